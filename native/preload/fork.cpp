#include "preload/fork.hpp"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>

#include "preload/growth_timer.hpp"
#include "preload/hook.hpp"
#include "preload/process.hpp"
#include "preload/report.hpp"
#include "preload/signal_deferral.hpp"
#include "preload/signal_stacks.hpp"
#include "preload/signals.hpp"

extern "C" {
void lock_streams() __asm__("_IO_list_lock");
void unlock_streams() __asm__("_IO_list_unlock");
void reset_streams_lock() __asm__("_IO_list_resetlock");
}

namespace ebbtide::preload {
namespace {

constinit Mutex joining;
std::uint32_t generation = 0;
// Both belong to the holder of `joining`.
KernelMask mask_before_fork = 0;
Status prepared;

void prepare() {
  // fork() takes this after us, and its holder may be waiting for a thread that faults.
  lock_streams();
  // No handler may run on top of the locks below, since it could fork or allocate.
  const KernelMask mask = block_signals(kAllButFaults);
  joining.lock();
  mask_before_fork = mask;
  if (!has_joined()) return;
  Process& self = process();
  suspend_growth_timers();
  self.mappings.lock().lock();
  self.heap().lock().lock();
  block_signals(mask_of(SIGSEGV));
  require_registered();
  self.heap().before_fork();
  // A Python child soon copies part of its parent's objects, just by counting references.
  const Row& row = self.residency.row();
  const std::int64_t unpageable = std::max(row.other_bytes.load(), row.forked_bytes.load());
  prepared = self.residency.before_fork(std::min<std::int64_t>(unpageable / 8, 32 * kMiB));
}

// Returns the mask to set once nothing is held.
KernelMask unlock_all() {
  if (has_joined()) {
    process().heap().lock().unlock();
    process().mappings.lock().unlock();
    resume_growth_timers();
  }
  const KernelMask mask = mask_before_fork;
  joining.unlock();
  return mask;
}

void resume_parent() {
  if (has_joined()) process().residency.after_fork_in_parent();
  const KernelMask mask = unlock_all();
  unlock_streams();
  set_kernel_mask(mask);
}

void resume_child() {
  ++generation;
  own_signals_in_child();
  restart_deferral_in_child();
  SignalStack::keep_only_callers();
  if (has_joined()) {
    require(prepared);
    Process& self = process();
    require(self.fork_mark.set());
    self.residency.after_fork_in_child();
    self.heap().start_child();
    self.budget_monitor.reset_in_child();
    ++self.ledger.totals().processes;
  }
  const KernelMask mask = unlock_all();
  reset_streams_lock();
  set_kernel_mask(mask);
}

using Handler = void (*)();
void register_innermost();

}  // namespace

// Other libraries' handlers may touch managed memory, so ours must lock last and unlock first.
// That is the place of whoever registers first, and libraries start before we do.
HOOK(int, __register_atfork, (Handler before, Handler in_parent, Handler in_child, void* library)) {
  register_innermost();
  return NEXT(__register_atfork)(before, in_parent, in_child, library);
}

namespace {

void register_innermost() {
  static std::atomic<bool> registered;
  if (!registered.exchange(true)) {
    NEXT(__register_atfork)(prepare, resume_parent, resume_child, nullptr);
  }
}

}  // namespace

void install_fork_handlers() {
  // Starting a thread allocates, so that must follow the next allocator's own handler.
  void* volatile block = std::malloc(1);
  std::free(block);
  hook___register_atfork(
      nullptr, nullptr,
      [] {
        if (has_joined()) process().budget_monitor.restart_in_child();
      },
      nullptr);
}

Mutex& joining_lock() { return joining; }

std::uint32_t fork_generation() { return generation; }

}  // namespace ebbtide::preload
