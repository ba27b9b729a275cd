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

// A path that is too long is cut off.
template <auto kField>
void def_path(nb::class_<JobSettings>& settings, const char* name) {
  settings.def_prop_rw(
      name, [](const JobSettings& self) { return nb::bytes((self.*kField).data()); },
      [](JobSettings& self, const nb::bytes& path) {
        auto& field = self.*kField = {};
        std::string_view(path.c_str(), path.size()).copy(field.data(), field.size() - 1);
      });
}

void bind_settings(nb::module_& module) {
  nb::enum_<Compression>(module, "Compression")
      .value("NEVER", Compression::kNever)
      .value("IF_FASTER", Compression::kIfFaster)
      .value("ALWAYS", Compression::kAlways);
  nb::class_<Capabilities>(module, "Capabilities")
      .def(nb::init<std::int64_t, bool, bool>(), "fill_rate"_a, "timers_never_interrupt_calls"_a,
           "forks_copy_huge_pages"_a);
  nb::class_<JobSettings> settings(module, "JobSettings");
  settings.def(nb::init<>())
      .def_rw("max_budget", &JobSettings::max_budget)
      .def_rw("page_size", &JobSettings::page_size)
      .def_rw("rows", &JobSettings::rows)
      .def_rw("slots", &JobSettings::slots)
      .def_rw("shares", &JobSettings::shares)
      .def_rw("numa_node", &JobSettings::numa_node)
      .def_rw("tracing", &JobSettings::tracing)
      .def_rw("mapped_subpage_size", &JobSettings::mapped_subpage_size)
      .def_rw("max_mapped_subpages", &JobSettings::max_mapped_subpages)
      .def_rw("splits_regardless", &JobSettings::splits_regardless)
      .def_rw("best_subpage_method", &JobSettings::best_subpage_method)
      .def_rw("compression", &JobSettings::compression)
      .def_rw("capabilities", &JobSettings::capabilities)
      .def_rw("direct_io_is_buffered", &JobSettings::direct_io_is_buffered)
      .def_rw("file_size_limits_slots", &JobSettings::file_size_limits_slots)
      .def_rw("first_lock_file", &JobSettings::first_lock_file)
      .def_rw("max_unpinned_frames", &JobSettings::max_unpinned_frames)
      .def_rw("max_transfer_pin_bytes", &JobSettings::max_transfer_pin_bytes)
      .def_rw("shortest_round", &JobSettings::shortest_round)
      .def_rw("evicts_at_each_allocation", &JobSettings::evicts_at_each_allocation)
      .def_rw("spills_to_page_cache", &JobSettings::spills_to_page_cache);
  def_path<&JobSettings::journals_path>(settings, "journals_path");
  def_path<&JobSettings::spill_path>(settings, "spill_path");
  def_path<&JobSettings::spill_directory>(settings, "spill_directory");
  def_path<&JobSettings::lock_files_path>(settings, "lock_files_path");
}

nb::bytes bytes_of(const PythonLine& line) { return nb::bytes(line.data(), line.size()); }

void bind_inquiry(nb::module_& module) {
  nb::class_<Inquiry>(module, "Inquiry")
      .def("begin",
           [](Inquiry& self) {
             self.touched_bytes = 0;
             self.number = self.number % UINT8_MAX + 1;  // a page that was never counted has 0
           })
      .def("ask", [](Inquiry& self) { self.stage = Inquiry::Stage::kAsked; })
      .def_prop_ro("touched_bytes", [](const Inquiry& self) { return self.touched_bytes.load(); })
      .def_prop_ro("is_answered",
                   [](const Inquiry& self) { return self.stage == Inquiry::Stage::kAnswered; })
      .def_prop_ro("block_bytes", [](const Inquiry& self) { return self.block_bytes.load(); })
      .def_prop_ro("allocating_line",
                   [](const Inquiry& self) { return bytes_of(self.allocating_line); })
      .def_prop_ro("waiting_line", [](const Inquiry& self) { return bytes_of(self.waiting_line); });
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
    return ledger.open(path.c_str(), inode).ok() ? ledger.budget() : 0;
  });
  bind_settings(module);
  bind_inquiry(module);
  nb::class_<Ledger>(module, "Ledger")
      .def("__init__",
           [](Ledger* self, const JobSettings& settings) {
             const Status status = (new (self) Ledger)->create(settings);
             if (status.ok()) return;
             self->~Ledger();
             require(status);
           })
      .def("set_budget", &Ledger::set_budget, "budget"_a, "headroom"_a)
      .def("take_peak_live_bytes",
           [](Ledger& self) { return self.totals().peak_live_bytes.exchange(self.live_bytes()); })
      .def("fileno", [](Ledger& self) { return self.file().number(); })
      .def("reap", [](Ledger& self) { self.reap(std::nullopt); })
      .def("is_taken", [](Ledger& self,
                          RowIndex row) { return row < self.rows().size() && self.row(row).taken; })
      .def("monitor_thread", of_row<&Row::monitor_thread>)
      .def("process_id", of_row<&Row::process_id>)
      .def("frame_bytes", of_row<&Row::frame_bytes>)
      .def("fixed_bytes", of_row<&Row::fixed_bytes>)
      .def("heartbeat", of_row<&Row::heartbeat>)
      .def("mappings", of_row<&Row::mappings>)
      .def("limit_mappings", [](Ledger& self, RowIndex row,
                                std::int64_t most) { checked_row(self, row).max_mappings = most; })
      .def("renew_heartbeat",
           [](Ledger& self, RowIndex row) { checked_row(self, row).heartbeat = sys::now(); })
      .def("holds_what_others_need",
           [](Ledger& self, RowIndex row) {
             return holds_what_others_need(self, checked_row(self, row), sys::now());
           })
      .def("begin_survey", &Ledger::begin_survey)
      .def("end_survey", &Ledger::end_survey, "unseen_bytes"_a)
      .def("set_code_room",
           [](Ledger& self, std::int64_t bytes) { self.totals().code_room_bytes = bytes; })
      .def("set_spill_capacity",
           [](Ledger& self, std::int64_t bytes) { self.totals().spill_capacity = bytes; })
      .def_prop_ro("counted_bytes", &Ledger::counted_bytes)
      .def_prop_ro("shared_subpage_bytes",
                   [](const Ledger& self) {
                     std::int64_t bytes = 0;
                     for (const Row& row : self.rows()) bytes += row.shared_subpage_bytes;
                     return bytes;
                   })
      .def_prop_ro("resident_bytes", &Ledger::resident_bytes)
      .def_prop_ro("stopped", [](const Ledger& self) { return self.totals().stopped.load(); })
      .def_prop_ro("stop_line",
                   [](const Ledger& self) { return nb::bytes(self.totals().stop_line.data()); })
      .def_prop_ro("preloaded", [](const Ledger& self) { return self.totals().preloaded.load(); })
      .def_prop_ro("has_outsider",
                   [](const Ledger& self) { return self.totals().has_outsider.load(); })
      .def_prop_ro("wants_last_warning",
                   [](const Ledger& self) { return self.totals().wants_last_warning.load(); })
      .def("owe_last_warning",
           [](Ledger& self, bool is_owed) { self.totals().owes_last_warning = is_owed; })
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
      .def_prop_ro("spill_capacity", total<&JobTotals::spill_capacity>)
      .def_prop_ro("rows_ever", total<&JobTotals::rows_ever>)
      .def_prop_ro("inquiry", [](const Ledger& self) -> Inquiry& { return self.totals().inquiry; })
      .def_prop_ro("processes", total<&JobTotals::processes>)
      .def_prop_ro("faults", total<&JobTotals::faults>)
      .def_prop_ro("stall_nanoseconds", total<&JobTotals::stall_nanoseconds>)
      .def_prop_ro("waiting_nanoseconds", total<&JobTotals::waiting_nanoseconds>)
      .def_prop_ro("engine_nanoseconds", total<&JobTotals::engine_nanoseconds>)
      .def_prop_ro("spill_read_bytes", total<&JobTotals::spill_read_bytes>)
      .def_prop_ro("spill_written_bytes", total<&JobTotals::spill_written_bytes>)
      .def_prop_ro("compression_saved_bytes", total<&JobTotals::compression_saved_bytes>)
      .def_prop_ro(
          "sampled_bytes",
          [](const Ledger& self) { return self.totals().codec_trials.sampled_bytes.load(); })
      .def_prop_ro(
          "codec_trials",
          [](const Ledger& self) {
            nb::list trials;
            for (const CodecTrials::Method& each : self.totals().codec_trials.methods) {
              trials.append(nb::make_tuple(each.packed_bytes.load(), each.nanoseconds.load()));
            }
            return trials;
          })
      .def_prop_ro("peak_counted_bytes", total<&JobTotals::peak_counted_bytes>)
      .def_prop_ro("peak_live_bytes", total<&JobTotals::peak_live_bytes>);
}

}  // namespace ebbtide::bindings
