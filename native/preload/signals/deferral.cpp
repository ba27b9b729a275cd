#include "preload/signals/deferral.hpp"

#include <utility>

#include "preload/signals/threads.hpp"
#include "preload/support/job.hpp"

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
// The thread that owns these variables, known once it has left the allocator for the first time.
// A thread made by clone() may share them.
thread_local constinit long owner_thread = 0;

bool is_own_thread() { return owner_thread == 0 || owner_thread == sys::thread_id(); }

bool is_deferring() { return deferral.is_deferring && is_own_thread(); }

}  // namespace

void run_pending_work() {
  if (!has_started_up()) return;
  deferral.has_pending_work = false;
  if (!has_job()) return;
  if (deferred.state == State::kWaiting) {
    deferred.state = State::kRaised;
    // The kernel drops the signal if another SIGSEGV is pending for the thread just then.
    constexpr int kAttempts = 4;
    for (int attempt = 0; attempt < kAttempts && deferred.state == State::kRaised; ++attempt) {
      sys::raise_signal(SIGSEGV);
    }
  }
  if (owner_thread == 0) {
    const sys::KeepErrno keep;
    owner_thread = sys::thread_id();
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
  deferral.has_pending_work = true;
}

bool defer(const Delivery& delivery, const siginfo_t& info, ucontext_t& context) {
  if ((mask_of(delivery.signal) & kDeferrable) == 0 || !is_deferring()) return false;
  if (deferred.state != State::kNone) return false;  // something has unblocked signals again
  deferred.delivery = delivery;
  deferred.info = info;
  deferred.interrupted_mask = kernel_part(context.uc_sigmask);
  deferred.state = State::kWaiting;
  deferral.has_pending_work = true;
  set_kernel_part(context.uc_sigmask,
                  (deferred.interrupted_mask | kDeferrable) & ~kReservedSignals);
  return true;
}

std::optional<Delivery> take_deferred(siginfo_t& info, ucontext_t& context) {
  // If its queue of signals is full, the kernel drops the details and reports SI_USER.
  const bool is_raised = info.si_code == SI_TKILL || (info.si_code == SI_USER && info.si_pid == 0);
  if (info.si_signo != SIGSEGV || !is_raised) return std::nullopt;
  if (deferred.state != State::kRaised || !is_own_thread()) return std::nullopt;
  deferred.state = State::kNone;
  info = deferred.info;
  set_kernel_part(context.uc_sigmask, deferred.interrupted_mask);
  return deferred.delivery;
}

void restart_deferral_in_child() { owner_thread = sys::thread_id(); }

}  // namespace ebbtide::preload
