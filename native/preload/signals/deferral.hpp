// Keeps the program's signal handlers out of the allocator, ours and the next alike.
//
// fork() takes the allocators' locks, and faults wait while it does. A handler that interrupted a
// holder of such a lock could therefore neither fork nor touch paged memory. So a signal that
// arrives in the allocator is deferred, and delivered on the way out. Blocking signals would do
// the same, at the price of two system calls.
#pragma once

#include <atomic>
#include <optional>

#include "platform/signals.hpp"
#include "preload/signals/delivery.hpp"

namespace ebbtide::preload {

struct DeferralFlags {
  std::atomic<bool> is_deferring;
  // A signal was deferred, or the thread is in the allocator for the first time. The latter finds
  // the threads that libc starts for itself, which free a block before they call the program back.
  std::atomic<bool> has_pending_work;
};
extern thread_local constinit DeferralFlags deferral;
void run_pending_work();

// Defers signals for a scope, which may nest. It must not wait for the program's own code.
class SignalsDeferred {
 public:
  SignalsDeferred() {
    deferral.is_deferring.store(true, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
  }
  SignalsDeferred(const SignalsDeferred&) = delete;
  SignalsDeferred& operator=(const SignalsDeferred&) = delete;
  ~SignalsDeferred() {
    if (is_nested_) [[unlikely]] {
      return;
    }
    std::atomic_signal_fence(std::memory_order_seq_cst);
    deferral.is_deferring.store(false, std::memory_order_relaxed);
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (deferral.has_pending_work.load(std::memory_order_relaxed)) [[unlikely]] {
      run_pending_work();
    }
  }

 private:
  bool is_nested_ = deferral.is_deferring.load(std::memory_order_relaxed);
};

// Surrounds one of the program's handlers. A crash cannot be deferred, and its handler may jump out
// of the allocator and never return.
class DeferralSuspended {
 public:
  DeferralSuspended();
  DeferralSuspended(const DeferralSuspended&) = delete;
  DeferralSuspended& operator=(const DeferralSuspended&) = delete;
  ~DeferralSuspended();

 private:
  bool was_deferring_;
  bool had_signal_ = false;
};

// True if the signal is deferred. The thread then goes on with later signals blocked, so they keep
// their order, and raises SIGSEGV at the end of the scope to get a real frame for this one.
bool defer(const Delivery& delivery, const siginfo_t& info, ucontext_t& context);
// If this is that SIGSEGV, makes its frame the deferred signal's.
std::optional<Delivery> take_deferred(siginfo_t& info, ucontext_t& context);
void restart_deferral_in_child();

// Every signal except those that report a crash, and libc's own two.
inline constexpr KernelMask kDeferrable =
    ~(mask_of(SIGSEGV) | mask_of(SIGBUS) | mask_of(SIGFPE) | mask_of(SIGILL) | mask_of(SIGTRAP) |
      mask_of(SIGSYS) | mask_of(SIGABRT) | mask_of(kCancelSignal) | mask_of(kSetuidSignal));

}  // namespace ebbtide::preload
