#include "preload/process/fork.hpp"

#include <algorithm>

#include "platform/signals.hpp"
#include "preload/budget/codec_loading.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/regions.hpp"
#include "preload/memory/thread_cache.hpp"
#include "preload/process/join.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/support/job.hpp"

extern "C" {
void lock_streams() __asm__("_IO_list_lock");
void unlock_streams() __asm__("_IO_list_unlock");
void reset_streams_lock() __asm__("_IO_list_resetlock");
}

namespace ebbtide::preload {
namespace {

// Both belong to the holder of the join lock.
KernelMask mask_before_fork = 0;
Status prepared;

// Returns the mask to set once nothing is held.
KernelMask unlock_all() {
  if (has_joined()) {
    heap().lock().unlock();
    regions().lock().unlock();
    resume_growth_timers();
    resume_codec_loading();
  }
  unlock_shards();
  const KernelMask mask = mask_before_fork;
  join_lock().unlock();
  return mask;
}

// A Python child soon copies part of its parent's objects, just by counting references. In huge
// pages, even a small Python's scattered writes come to about 30 MiB on each side.
std::int64_t bytes_soon_copied() {
  if (engine().settings().capabilities.forks_copy_huge_pages) {
    return std::min<std::int64_t>(engine().ledger.budget() / 4, 64 * kMiB);
  }
  const Row& row = engine().residency.row();
  const std::int64_t unpageable = std::max(row.unpageable_bytes.load(), row.forked_bytes.load());
  return std::min<std::int64_t>(unpageable / 8, 32 * kMiB);
}

}  // namespace

void prepare_fork() {
  keep_own_stack();
  // fork() would take this lock after ours, and its holder may be waiting for a thread that faults.
  lock_streams();
  // No handler may run while the locks below are held, since it could fork or allocate.
  const KernelMask mask = sys::block_signals(kAllButFaults);
  join_lock().lock();
  mask_before_fork = mask;
  lock_shards();
  if (!has_joined()) return;
  suspend_codec_loading();
  suspend_growth_timers();
  regions().lock().lock();
  heap().lock().lock();
  sys::block_signals(kFaultSignals);
  require_registered();
  heap().before_fork();
  prepared = engine().residency.before_fork(bytes_soon_copied());
}

void finish_fork_in_parent() {
  if (has_joined()) engine().residency.after_fork_in_parent();
  const KernelMask mask = unlock_all();
  unlock_streams();
  sys::set_signal_mask(mask);
}

void finish_fork_in_child() {
  record_process_id();
  restart_deferral_in_child();
  restart_masks_in_child();
  SignalStack::release_others();
  thread_cache.after_fork_in_child();
  if (has_joined()) {
    ++engine().fork_generation;
    require(prepared);
    require(engine().fork_mark.set());
    engine().residency.after_fork_in_child();
    heap().after_fork_in_child();
    budget_monitor().reset_in_child();
    forget_codec_loading();
    ++engine().ledger.totals().processes;
  }
  const KernelMask mask = unlock_all();
  reset_streams_lock();
  sys::set_signal_mask(mask);
}

void restart_threads_in_child() {
  if (has_joined()) budget_monitor().restart_in_child();
}

}  // namespace ebbtide::preload
