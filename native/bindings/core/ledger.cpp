// The launcher's side of the ledger.
#include "ledger/ledger.hpp"

#include <cstring>
#include <string_view>

#include "bindings/core/bindings.hpp"
#include "ledger/division.hpp"
#include "ledger/timing.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide::bindings {
namespace {

template <std::size_t kSize>
void copy_text(const nb::bytes& text, std::array<char, kSize>& to) {
  std::string_view(text.c_str(), text.size()).copy(to.data(), kSize - 1);
}

template <Tally JobTotals::* kField>
std::int64_t total(const Ledger& ledger) {
  return ledger.totals().*kField;
}

Row& checked_row(const Ledger& ledger, RowIndex row) {
  if (row >= ledger.rows().size()) throw nb::index_error();
  return ledger.row(row);
}

template <Tally Row::* kField>
std::int64_t of_row(const Ledger& ledger, RowIndex row) {
  return checked_row(ledger, row).*kField;
}

}  // namespace

void bind_ledger(nb::module_& module) {
  module.attr("LONGEST_ROUND_NANOSECONDS") = kLongestRound;
  module.def("budget_of", [](const nb::bytes& path, std::uint64_t inode) -> std::int64_t {
    Ledger ledger;
    return ledger.open(path.c_str(), inode).ok() ? ledger.settings().budget : 0;
  });
  nb::class_<Ledger>(module, "Ledger")
      .def(
          "__init__",
          [](Ledger* self, std::int64_t budget, std::int64_t headroom, std::int64_t page_size,
             std::uint32_t rows, std::uint32_t slots, std::uint32_t shares, int numa_node,
             bool torture, bool tracing, std::uint32_t piece_size, std::uint32_t most_pieces,
             std::int64_t fill_rate, bool uses_growth_timers, const nb::bytes& journals_path,
             const nb::bytes& spill_path, const nb::bytes& spill_directory) {
            JobSettings settings{budget,      headroom,  page_size,         rows,    slots,
                                 shares,      numa_node, torture,           tracing, piece_size,
                                 most_pieces, fill_rate, uses_growth_timers};
            copy_text(journals_path, settings.journals_path);
            copy_text(spill_path, settings.spill_path);
            copy_text(spill_directory, settings.spill_directory);
            const Status status = (new (self) Ledger)->create(settings);
            if (status.ok()) return;
            self->~Ledger();
            require(status);
          },
          nb::kw_only(), "budget"_a, "headroom"_a, "page_size"_a, "rows"_a, "slots"_a, "shares"_a,
          "numa_node"_a, "torture"_a, "tracing"_a, "piece_size"_a, "most_pieces"_a, "fill_rate"_a,
          "uses_growth_timers"_a, "journals_path"_a, "spill_path"_a, "spill_directory"_a)
      .def("fileno", [](Ledger& self) { return self.file().number(); })
      .def("reap", [](Ledger& self) { self.reap(std::nullopt); })
      .def("is_taken", [](Ledger& self,
                          RowIndex row) { return row < self.rows().size() && self.row(row).taken; })
      .def("keeper_thread", of_row<&Row::keeper_thread>)
      .def("heartbeat", of_row<&Row::heartbeat>)
      .def("mappings", of_row<&Row::mappings>)
      .def("limit_mappings", [](Ledger& self, RowIndex row,
                                std::int64_t most) { checked_row(self, row).most_mappings = most; })
      .def("vouch_for",
           [](Ledger& self, RowIndex row) { checked_row(self, row).heartbeat = sys::now(); })
      .def("holds_what_others_need",
           [](Ledger& self, RowIndex row) {
             return holds_what_others_need(self, checked_row(self, row), sys::now());
           })
      .def("begin_survey", &Ledger::begin_survey)
      .def("end_survey", &Ledger::end_survey, "unseen_bytes"_a)
      .def("set_spill_capacity",
           [](Ledger& self, std::int64_t bytes) { self.totals().spill_capacity = bytes; })
      .def_prop_ro("counted_bytes", &Ledger::counted_bytes)
      .def_prop_ro("resident_bytes", &Ledger::resident_bytes)
      .def_prop_ro("stopped", [](const Ledger& self) { return self.totals().stopped.load(); })
      .def_prop_ro("stop_line",
                   [](const Ledger& self) { return nb::bytes(self.totals().stop_line.data()); })
      .def_prop_ro("preloaded", [](const Ledger& self) { return self.totals().preloaded.load(); })
      .def_prop_ro("slots_ever", [](const Ledger& self) { return self.totals().slots.ever.load(); })
      .def_prop_ro("slots_claimed",
                   [](const Ledger& self) { return self.totals().slots.claimed.load(); })
      .def_prop_ro("live_bytes", &Ledger::live_bytes)
      .def_prop_ro("has_claims",
                   [](const Ledger& self) {
                     return std::ranges::any_of(
                         self.rows(), [](const Row& row) { return row.claimed_bytes != 0; });
                   })
      .def_prop_ro("shared_memory_added", total<&JobTotals::shared_memory_added>)
      .def_prop_ro("rows_ever", total<&JobTotals::rows_ever>)
      .def_prop_ro("paging_block_bytes", total<&JobTotals::paging_block_bytes>)
      .def_prop_ro("processes", total<&JobTotals::processes>)
      .def_prop_ro("faults", total<&JobTotals::faults>)
      .def_prop_ro("stall_nanoseconds", total<&JobTotals::stall_nanoseconds>)
      .def_prop_ro("spill_read_bytes", total<&JobTotals::spill_read_bytes>)
      .def_prop_ro("spill_written_bytes", total<&JobTotals::spill_written_bytes>)
      .def_prop_ro("peak_counted_bytes", total<&JobTotals::peak_counted_bytes>)
      .def_prop_ro("peak_live_bytes", total<&JobTotals::peak_live_bytes>);
}

}  // namespace ebbtide::bindings
