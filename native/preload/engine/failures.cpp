#include "preload/engine/failures.hpp"

#include <atomic>

#include "ledger/protocol.hpp"
#include "platform/files.hpp"
#include "platform/process.hpp"
#include "preload/engine/engine.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

std::string_view disk_remedy() {
  return engine().settings().file_size_limits_slots
             ? "Raise ulimit -f, which limits the spill file, or --budget."
             : "Free some space, choose another --spill-dir, or raise --budget or --spill-limit.";
}

Bytes bytes(std::int64_t count) { return {static_cast<std::uint64_t>(count < 0 ? 0 : count)}; }

void explain(Text& line, Status status) {
  const JobSettings& settings = engine().settings();
  const std::string_view directory = settings.spill_directory.data();
  const Bytes spilled = bytes(engine().ledger.totals().slots.claimed * settings.page_size);
  switch (status.failure) {
    case Failure::kSpillLimit:
      line << "the spill file in " << directory << " is full at its limit of "
           << bytes(settings.slots * settings.page_size) << ". " << disk_remedy();
      break;
    case Failure::kSpillWrite:
      line << "cannot write to the spill file in " << directory << ", which holds " << spilled
           << ": " << Errno{status.error} << ". " << disk_remedy();
      break;
    case Failure::kSpillRead:
      line << "cannot read the spill file in " << directory << ", which holds " << spilled << ": "
           << Errno{status.error} << ". Check the disk, or choose another --spill-dir.";
      break;
    case Failure::kChecksum:
      line << "a page read back from the spill file in " << directory << ", which holds " << spilled
           << ", fails its checksum. Check the disk, or choose another --spill-dir.";
      break;
    case Failure::kLedger:
      line << "a process cannot reach the job's spill file and accounts: " << Errno{status.error}
           << ". It needs four descriptors of its own, and a job may have "
           << std::uint64_t{settings.rows} << " paging processes.";
      break;
    default:
      line << "the kernel refused a memory mapping with " << bytes(engine().ledger.resident_bytes())
           << " paged in: " << Errno{status.error}
           << ". Lower --budget, or raise ulimit -v or vm.max_map_count.";
  }
}

}  // namespace

void stop(Status status) {
  Text reason;
  explain(reason, status);
  stop(reason.c_str());
}

void stop(std::string_view reason) {
  Text line;
  line << kStoppedPrefix << reason;
  JobTotals& totals = engine().ledger.totals();
  if (!totals.stopping.exchange(true)) {
    // The program may have redirected its own stderr, so the launcher prints the line. The
    // spill path leads through the launcher's descriptors, and so shows whether that still lives.
    std::string_view(line.c_str()).copy(totals.stop_line.data(), totals.stop_line.size() - 1);
    if (sys::is_missing(engine().settings().spill_path.data())) line.print_line();
  } else {
    sys::sleep(200 * sys::kMillisecond);  // the first to stop may still be writing
  }
  totals.stopped = true;
  sys::exit_process(kStoppedStatus);
}

void require_registered() {
  if (engine().fork_mark.is_set()) return;
  stop(
      "a child made by clone() or _Fork() needs paged memory. Only fork() gives a child its own; "
      "use that, or exec at once.");
}

void report_refused_allocation(std::size_t size, std::int64_t promised, std::int64_t in_memory) {
  constexpr int kMaxReports = 3;
  static std::atomic<int> reports;
  if (reports++ >= kMaxReports) return;
  Text line;
  line << kMessagePrefix << "refused to allocate " << Bytes{size} << ": the job holds "
       << bytes(promised) << ", and has room for " << bytes(in_memory) << " in memory and "
       << bytes(engine().ledger.totals().spill_capacity) << " in the spill directory "
       << engine().settings().spill_directory.data() << ". " << disk_remedy();
  line.print_line();
}

}  // namespace ebbtide::preload
