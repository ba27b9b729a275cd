#include "preload/process/join.hpp"

#include "preload/budget/growth_timer.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/engine.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/inquiry.hpp"
#include "preload/memory/regions.hpp"
#include "preload/process/fallback.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

constinit Mutex lock;

constexpr HeapQueries kHeapQueries{
    .allocations = [] { return heap().allocations(); },
    .answer_inquiry_if_due = answer_inquiry_if_due,
};

Status open_parts() {
  global_engine.construct();
  global_budget_monitor.construct(engine(), kHeapQueries);
  Status status = engine().open(job_reference());
  if (status.ok()) status = budget_monitor().open();
  if (!status.ok()) {
    global_budget_monitor.destroy();
    global_engine.destroy();
    return status;
  }
  global_heap.construct(engine());
  global_regions.construct();
  ++engine().ledger.totals().processes;
  arena_start = engine().backend.space().start;
  arena_size = engine().backend.space().size;
  report_fallback();
  return {};
}

void report_failure_to_join(Status status) {
  // These mean that the launcher has gone. The job is then over, and its leftovers run unpaged.
  if (status.error == ENOENT || status.error == ESTALE) return;
  Ledger::mark_outsider(job_reference().path, job_reference().inode);
  Text line;
  line << kMessagePrefix << "process " << static_cast<std::uint64_t>(sys::process_id())
       << " runs unpaged, and may break the budget: "
       << (status.failure == Failure::kMapping ? "it cannot reserve addresses: "
                                               : "it cannot join the job: ")
       << Errno{status.error} << ".";
  if (status.error == EUSERS) line << " The job has as many paging processes as it may have.";
  line.print_line();
}

}  // namespace

bool try_to_join() {
  const SignalsBlocked blocked;
  const Locked locked(lock);
  if (!has_joined() && smallest_managed != SIZE_MAX) {
    if (const Status status = open_parts(); !status.ok()) {
      smallest_managed = SIZE_MAX;
      report_failure_to_join(status);
    }
    start_growth_timer();
  }
  return has_joined();
}

Mutex& join_lock() { return lock; }

}  // namespace ebbtide::preload
