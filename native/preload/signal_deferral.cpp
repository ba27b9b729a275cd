#include "preload/signal_deferral.hpp"

#include <sys/syscall.h>

#include <utility>

#include "preload/process.hpp"
#include "preload/threads.hpp"

namespace ebbtide::preload {

thread_local constinit DeferralFlags deferral{false, true};

namespace {

struct DeferredSignal {
  enum class State : std::uint8_t { kNone, kWaiting, kRaised };
  std::atomic<State> state;
  Delivery delivery;
  siginfo_t info;
  KernelMask interrupted_mask;
};
using State = DeferredSignal::State;

thread_local constinit DeferredSignal deferred{};
// Whose variables these are, from its first visit on. A thread made by clone() may share them.
thread_local constinit long thread_id = 0;

bool is_own_thread() { return thread_id == 0 || thread_id == sys::call(SYS_gettid); }

bool is_deferring() { return deferral.is_deferring && is_own_thread(); }

}  // namespace

void run_errands() {
  if (!has_arrived()) return;
  deferral.has_errand = false;
  if (job_reference() == nullptr) return;
  if (deferred.state == State::kWaiting) {
    deferred.state = State::kRaised;
    // The kernel drops the signal if another SIGSEGV is pending for the thread just then.
    constexpr int kAttempts = 4;
    for (int attempt = 0; attempt < kAttempts && deferred.state == State::kRaised; ++attempt) {
      sys::call(SYS_tkill, sys::call(SYS_gettid), SIGSEGV);
    }
  }
  if (thread_id == 0) {
    const sys::KeepErrno keep;
    thread_id = sys::call(SYS_gettid);
    register_thread();
  }
}

DeferralSuspended::DeferralSuspended() : was_deferring_(is_deferring()) {
  if (!was_deferring_) return;
  had_signal_ = deferred.state.exchange(State::kNone) == State::kWaiting;
  deferral.is_deferring = false;
}

DeferralSuspended::~DeferralSuspended() {
  if (!was_deferring_) return;
  deferral.is_deferring = true;
  if (!had_signal_) return;
  deferred.state = State::kWaiting;
  deferral.has_errand = true;
}

bool defer(const Delivery& delivery, const siginfo_t& info, ucontext_t& context) {
  if ((mask_of(delivery.signal) & kDeferrable) == 0 || !is_deferring()) return false;
  if (deferred.state != State::kNone) return false;  // something has opened the mask again
  deferred.delivery = delivery;
  deferred.info = info;
  deferred.interrupted_mask = kernel_part(context.uc_sigmask);
  deferred.state = State::kWaiting;
  deferral.has_errand = true;
  set_kernel_part(context.uc_sigmask,
                  (deferred.interrupted_mask | kDeferrable) & ~mask_of(SIGSEGV));
  return true;
}

std::optional<Delivery> take_deferred(siginfo_t& info, ucontext_t& context) {
  // With its queue of signals full, the kernel says SI_USER for want of anything better.
  const bool is_raised = info.si_code == SI_TKILL || (info.si_code == SI_USER && info.si_pid == 0);
  if (!is_raised || deferred.state != State::kRaised || !is_own_thread()) return std::nullopt;
  deferred.state = State::kNone;
  info = deferred.info;
  set_kernel_part(context.uc_sigmask, deferred.interrupted_mask);
  return deferred.delivery;
}

void restart_deferral_in_child() { thread_id = sys::call(SYS_gettid); }

}  // namespace ebbtide::preload
