// The planner's side of a journal, for any class that has one.
#pragma once

#include <nanobind/nanobind.h>

#include <vector>

#include "prediction/journal.hpp"

namespace ebbtide::bindings {

template <class T>
std::span<const T> items_of(const nanobind::bytes& packed) {
  return {static_cast<const T*>(packed.data()), packed.size() / sizeof(T)};
}

// `journal_of` takes the bound object to its Journal.
template <class Bound, class JournalOf>
void def_planner_side(nanobind::class_<Bound>& bound, JournalOf journal_of) {
  namespace nb = nanobind;
  bound
      .def("drain",
           [=](Bound& self) {
             Journal& journal = journal_of(self);
             std::vector<Event> events(std::min(journal.unread(), Journal::kEvents));
             return nb::bytes(events.data(), journal.drain(events) * sizeof(Event));
           })
      .def("offer",
           [=](Bound& self, std::uint64_t first_tick, const nb::bytes& first_uses,
               const nb::bytes& uses) {
             return journal_of(self).offer(
                 {first_tick, items_of<std::uint32_t>(first_uses), items_of<PlannedUse>(uses)});
           })
      .def_prop_ro("wants_plan", [=](Bound& self) { return journal_of(self).wants_plan(); });
}

}  // namespace ebbtide::bindings
