#include "preload/report.hpp"

#include <fcntl.h>
#include <sys/syscall.h>
#include <sysexits.h>
#include <unistd.h>

#include <cstdlib>

#include "preload/process.hpp"

namespace ebbtide::preload {
namespace {

constexpr std::string_view kDiskRemedy =
    "Free some space, choose another --spill-dir, or raise --budget or --spill-limit.";

Bytes bytes(std::int64_t count) { return {static_cast<std::uint64_t>(count < 0 ? 0 : count)}; }

void explain(Text& line, Status status) {
  const JobSettings& settings = process().settings();
  const std::string_view directory = settings.spill_directory.data();
  const Bytes spilled = bytes(process().ledger.totals().slots.claimed * settings.page_size);
  switch (status.failure) {
    case Failure::kSpillLimit:
      line << "the spill file in " << directory << " is full at its limit of "
           << bytes(settings.slots * settings.page_size) << ". " << kDiskRemedy;
      break;
    case Failure::kSpillWrite:
      line << "cannot write to the spill file in " << directory << ", which holds " << spilled
           << ": " << Errno{status.error} << ". " << kDiskRemedy;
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
           << ". It needs three descriptors of its own, and a job may have "
           << std::uint64_t{settings.rows} << " paging processes.";
      break;
    default:
      line << "the kernel refused a memory mapping with "
           << bytes(process().ledger.resident_bytes()) << " paged in: " << Errno{status.error}
           << ". Lower --budget, or raise ulimit -v or vm.max_map_count.";
  }
}

}  // namespace

void stop(Status status) {
  Text line;
  explain(line << "ebbtide: stopped: ", status);
  stop(line);
}

void stop(Text& line) {
  JobTotals& totals = process().ledger.totals();
  if (!totals.stopping.exchange(true)) {
    // The program may have redirected its own stderr, so the launcher speaks while it lives.
    std::string_view(line.c_str()).copy(totals.stop_line.data(), totals.stop_line.size() - 1);
    if (sys::call(SYS_faccessat, AT_FDCWD, process().settings().spill_path.data(), F_OK) ==
        -ENOENT) {
      line.print_line();
    }
  } else {
    sys::sleep(200 * sys::kMillisecond);  // the first to stop may still be writing
  }
  totals.stopped = true;
  while (true) sys::call(SYS_exit_group, EX_IOERR);
}

void require_registered() {
  if (process().fork_mark.is_set()) return;
  Text line;
  stop(line << "ebbtide: stopped: a child made by clone() or _Fork() needs paged memory. Only "
               "fork() gives a child its own; use that, or exec at once.");
}

void report_refused_allocation(std::size_t size, std::int64_t promised, std::int64_t in_memory) {
  constexpr int kMaxReports = 3;
  static std::atomic<int> reports;
  if (reports++ >= kMaxReports) return;
  Text line;
  line << "ebbtide: refused to allocate " << Bytes{size} << ": the job holds " << bytes(promised)
       << ", and has room for " << bytes(in_memory) << " in memory and "
       << bytes(process().ledger.totals().spill_capacity) << " in the spill directory "
       << process().settings().spill_directory.data() << ". " << kDiskRemedy;
  line.print_line();
}

void report_unmanaged_process(Status status) {
  // With the launcher gone, so is the job: what it left running is on its own.
  if (status.error == ENOENT || status.error == ESTALE) return;
  Text line;
  line << "ebbtide: process " << static_cast<std::uint64_t>(sys::call(SYS_getpid))
       << " runs unpaged, and may break the budget: "
       << (status.failure == Failure::kMapping ? "it cannot reserve addresses: "
                                               : "it cannot join the job: ")
       << Errno{status.error} << ".";
  line.print_line();
}

void abort_on_bad_pointer(const char* call) {
  Text line;
  line << "ebbtide: " << call << "(): invalid pointer or double free";
  line.print_line();
  std::abort();
}

void say_once(std::atomic<bool>& said, std::string_view words) {
  if (said.exchange(true)) return;
  Text line;
  line << "ebbtide: " << words;
  line.print_line();
}

}  // namespace ebbtide::preload
