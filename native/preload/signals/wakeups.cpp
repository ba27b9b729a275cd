#include "preload/signals/wakeups.hpp"

#include <utility>

#include "platform/process.hpp"
#include "platform/waits.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/masks.hpp"

namespace ebbtide::preload {
namespace {

// The kernel sends others, such as SIGPIPE and SIGPROF, to a thread in a way that looks the same.
constexpr KernelMask kSentToProcess = mask_of(SIGHUP) | mask_of(SIGINT) | mask_of(SIGQUIT) |
                                      mask_of(SIGTERM) | mask_of(SIGUSR1) | mask_of(SIGUSR2) |
                                      mask_of(SIGALRM) | mask_of(SIGWINCH);

// A thread may send another only a negative code. These stand for SI_USER and SI_KERNEL.
constexpr int kForwardedFromUser = -0xebb1, kForwardedFromKernel = -0xebb2;

thread_local constinit bool timer_found_restart = false;

// A signal that is sent to a thread stays with it, so it must be sure to be delivered there.
bool main_thread_accepts(int signal) {
  const sys::MainThread thread = sys::describe_main_thread();
  if (thread.has_ended || (blocked_by_main_thread() & mask_of(signal)) != 0) return false;
  // The kernel's mask also shows what jumps and handlers block, unless ours hides the program's.
  const bool is_hidden = (~thread.blocked & kAllButFaults & (mask_of(kCancelSignal) - 1)) == 0;
  return is_hidden || (thread.blocked & mask_of(signal)) == 0;
}

}  // namespace

void give_way_to_programs_signal(ucontext_t& context) {
  put_back_wait_mask(context);
  timer_found_restart = wait_to_restart(context) != sys::Wait::kNone;
}

bool forward_to_main_thread(const siginfo_t& info, const KernelAction& action) {
  if (info.si_code != SI_USER && info.si_code != SI_KERNEL) return false;
  // With SA_RESETHAND, this delivery has used up the handler.
  if ((mask_of(info.si_signo) & kSentToProcess) == 0 || (action.flags & SA_RESETHAND) != 0)
    return false;
  const sys::KeepErrno keep;
  if (sys::thread_id() == sys::process_id() || !main_thread_accepts(info.si_signo)) return false;
  siginfo_t forwarded = info;
  forwarded.si_code = info.si_code == SI_USER ? kForwardedFromUser : kForwardedFromKernel;
  return sys::signal_main_thread(forwarded);
}

void finish_late_arrival(siginfo_t& info, const KernelAction& action, ucontext_t& context) {
  const bool is_forwarded =
      info.si_code == kForwardedFromUser || info.si_code == kForwardedFromKernel;
  if (is_forwarded) info.si_code = info.si_code == kForwardedFromUser ? SI_USER : SI_KERNEL;
  if (!std::exchange(timer_found_restart, false) && !is_forwarded) return;
  const sys::KeepErrno keep;
  if (sys::is_ended_by(wait_to_restart(context), action.flags)) interrupt_wait(context);
}

}  // namespace ebbtide::preload
