// The calls that set signal actions, masks and stacks.
#include "platform/signals.hpp"

#include <pthread.h>
#include <sys/syscall.h>

#include <csignal>

#include "preload/hooks/exports.hpp"
#include "preload/hooks/startup.hpp"
#include "preload/hooks/traps.hpp"
#include "preload/memory/pins.hpp"
#include "preload/process/fault_handler.hpp"
#include "preload/signals/actions.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

using Action = struct sigaction;

std::atomic<KernelMask> interrupting{0};  // as chosen by siginterrupt()

int set_by_libc(int signal, const KernelAction* action, KernelAction* old);

int set_by_kernel(int signal, const KernelAction* action, KernelAction* old) {
  return static_cast<int>(
      sys::gate(SYS_rt_sigaction, long{signal}, action, old, sizeof(KernelMask)));
}

KernelAction for_kernel(const Action& action) {
  return {action.sa_handler, static_cast<unsigned>(action.sa_flags), action.sa_restorer,
          kernel_part(action.sa_mask)};
}

Action for_libc(const KernelAction& action) {
  Action result{};
  result.sa_handler = action.handler;
  result.sa_flags = static_cast<int>(action.flags);
  result.sa_restorer = action.restorer;
  set_kernel_part(result.sa_mask, action.mask);
  return result;
}

sighandler_t set_handler(int signal, sighandler_t handler, unsigned long flags) {
  if (handler == SIG_ERR || signal < 1 || signal > kLastSignal) return fail<sighandler_t>(EINVAL);
  if ((interrupting & mask_of(signal)) != 0) flags &= ~static_cast<unsigned long>(SA_RESTART);
  const KernelAction action{handler, flags, nullptr,
                            (flags & SA_NODEFER) != 0 ? 0 : mask_of(signal)};
  KernelAction old{};
  return change_action(set_by_libc, signal, &action, &old) == 0 ? old.handler : SIG_ERR;
}

int without_reserved(int mask) { return mask & ~static_cast<int>(kReservedSignals); }

}  // namespace

HOOK(int, sigaction, (int signal, const Action* action, Action* old)) {
  const KernelAction wanted = action != nullptr ? for_kernel(*action) : KernelAction{};
  KernelAction previous{};
  if (change_action(set_by_libc, signal, action != nullptr ? &wanted : nullptr, &previous) != 0) {
    return -1;
  }
  if (old != nullptr) *old = for_libc(previous);
  return 0;
}

HOOK(int, __sigaction, (int signal, const Action* action, Action* old)) {
  return hook_sigaction(signal, action, old);
}

namespace {

int set_by_libc(int signal, const KernelAction* action, KernelAction* old) {
  const Action wanted = action != nullptr ? for_libc(*action) : Action{};
  Action previous{};
  if (UNTRAPPED(sigaction)(signal, action != nullptr ? &wanted : nullptr, &previous) != 0)
    return -1;
  *old = for_kernel(previous);
  return 0;
}

}  // namespace

void install_signal_handlers() { take_over_signals(set_by_libc, on_fault, on_trap); }

long raw_sigaction(int signal, const KernelAction* action, KernelAction* old, size_t mask_size) {
  if (mask_size != sizeof(KernelMask)) return fail(EINVAL);
  return change_action(set_by_kernel, signal, action, old);
}

#define HOOK_SIGNAL(name, flags)                                          \
  HOOK(sighandler_t, name, (int signal, sighandler_t handler)) {          \
    return has_taken_over_signals() ? set_handler(signal, handler, flags) \
                                    : NEXT(name)(signal, handler);        \
  }
HOOK_SIGNAL(signal, SA_RESTART)
HOOK_SIGNAL(bsd_signal, SA_RESTART)
HOOK_SIGNAL(ssignal, SA_RESTART)
HOOK_SIGNAL(sysv_signal, SA_RESETHAND | SA_NODEFER)
HOOK_SIGNAL(__sysv_signal, SA_RESETHAND | SA_NODEFER)

HOOK(int, siginterrupt, (int signal, int interrupts)) {
  if (NEXT(siginterrupt)(signal, interrupts) != 0) return -1;
  if (interrupts != 0) {
    interrupting |= mask_of(signal);
  } else {
    interrupting &= ~mask_of(signal);
  }
  return 0;
}

HOOK(sighandler_t, sigset, (int signal, sighandler_t handler)) {
  if (!has_taken_over_signals()) return NEXT(sigset)(signal, handler);
  KernelAction old{};
  if (change_action(set_by_libc, signal, nullptr, &old) != 0) return SIG_ERR;
  if (is_reserved(signal))
    return handler == SIG_HOLD ? old.handler : set_handler(signal, handler, 0);
  const sighandler_t result = NEXT(sigset)(signal, handler);
  wrap_installed_handler(signal);
  return is_wrapper(result) ? old.handler : result;
}

HOOK(int, sigignore, (int signal)) { return set_handler(signal, SIG_IGN, 0) == SIG_ERR ? -1 : 0; }

HOOK(int, sigprocmask, (int how, const sigset_t* mask, sigset_t* old)) {
  return change_mask(NEXT(sigprocmask), how, mask, old);
}
HOOK(int, pthread_sigmask, (int how, const sigset_t* mask, sigset_t* old)) {
  return change_mask(NEXT(pthread_sigmask), how, mask, old);
}
HOOK(int, sigblock, (int mask)) { return NEXT(sigblock)(without_reserved(mask)); }
HOOK(int, sigsetmask, (int mask)) { return NEXT(sigsetmask)(without_reserved(mask)); }
HOOK(int, sighold, (int signal)) { return is_reserved(signal) ? 0 : NEXT(sighold)(signal); }
HOOK(int, sigsuspend, (const sigset_t* mask)) { return NEXT(sigsuspend)(WaitMask(mask).get()); }
HOOK(int, pthread_attr_setsigmask_np, (pthread_attr_t * attributes, const sigset_t* mask)) {
  return NEXT(pthread_attr_setsigmask_np)(attributes, MaskWithoutReserved(mask).get());
}

HOOK(int, sigaltstack, (const stack_t* stack, stack_t* old)) {
  Pins pins(stack, sizeof *stack);
  pins.add(old, sizeof *old);
  if (!expects_job()) return NEXT(sigaltstack)(stack, old);
  const stack_t wanted = stack != nullptr ? *stack : stack_t{nullptr, SS_DISABLE, 0};
  if ((wanted.ss_flags & SS_DISABLE) == 0 &&
      !wire(wanted.ss_sp, wanted.ss_size, "a signal stack")) {
    return fail(ENOMEM);
  }
  SignalStack* ours = SignalStack::ensure();
  const Address here = address_of(__builtin_frame_address(0));
  stack_t previous = ours != nullptr ? ours->program_stack.describe(here) : stack_t{};
  if (stack != nullptr && ours != nullptr && ours->belongs_to_caller()) {
    const SignalsBlocked blocked;
    if (const int error = ours->program_stack.change(wanted, here); error != 0) return fail(error);
  } else if (stack != nullptr || ours == nullptr) {
    // The kernel has the program's own stack, or must have it: a vfork child's is not its parent's.
    if (NEXT(sigaltstack)(stack, ours == nullptr ? &previous : nullptr) != 0) return -1;
    SignalStack::ensure();
  }
  if (old != nullptr) *old = previous;
  return 0;
}

}  // namespace ebbtide::preload
