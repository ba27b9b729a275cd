#include "preload/signals/wakeups.hpp"

#include <atomic>
#include <bit>
#include <optional>
#include <utility>

#include "platform/process.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/masks.hpp"

namespace ebbtide::preload {
namespace {

// The kernel sends others, such as SIGPIPE and SIGPROF, to a thread in a way that looks the same.
constexpr KernelMask kSentToProcess =
    mask_of(SIGHUP) | mask_of(SIGINT) | mask_of(SIGQUIT) | mask_of(SIGTERM) | mask_of(SIGUSR1) |
    mask_of(SIGUSR2) | mask_of(SIGALRM) | mask_of(SIGCONT) | mask_of(SIGTSTP) | mask_of(SIGWINCH);

// Its address tells a wakeup from the program's signals.
constinit char marker = 0;
// The signal is not sent with the wakeup, which the kernel drops if a timer's signal is pending.
constinit std::atomic<int> latest_missed{0};
constinit std::atomic<std::uint32_t> missed_count{0};
thread_local constinit std::uint32_t missed_at_last_tick = 0;

bool is_main_thread() { return sys::thread_id() == sys::process_id(); }

bool asks_for_restart(int signal) {
  const std::optional<KernelAction> action = sys::signal_action(signal);
  return !action || (action->flags & SA_RESTART) != 0;
}

bool has_handler(int signal) {
  const std::optional<KernelAction> action = sys::signal_action(signal);
  return action && action->handler != SIG_DFL && action->handler != SIG_IGN;
}

}  // namespace

bool has_missed_main_thread(const siginfo_t& info) {
  return (info.si_code == SI_USER || info.si_code == SI_KERNEL) &&
         (mask_of(info.si_signo) & kSentToProcess) != 0 && !is_main_thread();
}

// It is kept out of line, since its caller may be on a small stack of the program's.
__attribute__((noinline)) void wake_main_thread(int signal) {
  const sys::KeepErrno keep;
  latest_missed = signal;
  ++missed_count;
  const std::optional<KernelMask> blocked = sys::signals_blocked_by_main_thread();
  // The engine's mask hides the program's. Then only a program that expects EINTR is woken.
  const bool is_known = blocked && (*blocked & kFaultSignals) == 0;
  if (is_known ? (*blocked & mask_of(signal)) != 0 : asks_for_restart(signal)) return;
  sys::signal_main_thread(SIGSEGV, &marker);
}

bool is_wakeup(const siginfo_t& info) {
  return info.si_code == SI_TIMER && info.si_value.sival_ptr == &marker;
}

std::uint32_t missed_signals() { return missed_count; }

bool missed_an_interruption(std::uint32_t count, KernelMask mask) {
  if (count == missed_count || !is_main_thread()) return false;
  const int signal = latest_missed;
  return (mask & mask_of(signal)) == 0 && !asks_for_restart(signal);
}

void end_wait_for_program(ucontext_t& context) {
  const std::uint32_t count = std::exchange(missed_at_last_tick, missed_count);
  put_back_wait_mask(context);
  if (!is_about_to_restart_wait(context)) return;
  const KernelMask mask = kernel_part(context.uc_sigmask) | kReservedSignals;
  const KernelMask pending = sys::pending_signals() & ~mask;
  const int next = std::countr_zero(pending) + 1;  // the kernel delivers the lowest first
  if ((pending != 0 && has_handler(next) && !asks_for_restart(next)) ||
      missed_an_interruption(count, mask)) {
    interrupt_wait(context);
  }
}

}  // namespace ebbtide::preload
