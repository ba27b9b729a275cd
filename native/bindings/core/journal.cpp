// The launcher's side of the processes' journals.
#include "bindings/core/journal.hpp"

#include "bindings/core/bindings.hpp"
#include "prediction/prediction.hpp"

namespace nb = nanobind;

namespace ebbtide::bindings {

void bind_journal(nb::module_& module) {
  module.attr("JOURNAL_BYTES") = Journal::file_bytes();
  module.attr("MAX_PLANNED_TICKS") = Journal::kMaxTicks;
  module.attr("MAX_PLANNED_USES") = Journal::kMaxUses;
  module.def("smallest_ticking", &Prediction::smallest_ticking);
  nb::class_<Journal> journal(module, "Journal");
  journal
      .def("__init__",
           [](Journal* self, const nb::bytes& path, std::size_t index) {
             require((new (self) Journal)->open(path.c_str(), index));
           })
      .def_prop_ro("lost_events", &Journal::lost_events);
  def_planner_side(journal, [](Journal& self) -> Journal& { return self; });
}

}  // namespace ebbtide::bindings
