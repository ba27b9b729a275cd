#include "preload/signals.hpp"

#include <sys/syscall.h>
#include <ucontext.h>

#include "preload/growth_timer.hpp"
#include "preload/hook.hpp"
#include "preload/process.hpp"
#include "preload/report.hpp"
#include "preload/signal_deferral.hpp"
#include "preload/signal_delivery.hpp"
#include "preload/signal_frames.hpp"
#include "preload/signal_stacks.hpp"

namespace ebbtide::preload {
namespace {

using Action = struct sigaction;

constexpr int kLastSignal = 64;

// Written to a fresh entry each time, so that readers need no lock.
class ProgramAction {
 public:
  KernelAction get() const { return entries_[current_]; }
  void set(const KernelAction& action) {
    const std::size_t entry = ++written_ % entries_.size();
    entries_[entry] = action;
    entries_[entry].mask &= ~kUnblockable;
    current_ = entry;
  }

 private:
  std::array<KernelAction, 16> entries_{};
  std::atomic<std::size_t> written_{0};
  std::atomic<std::size_t> current_{0};
};

// For SIGSEGV, the program's action. For the others, its last one that named a function: the kernel
// knows whether that still holds, and a signal that is on its way always finds a function.
constinit std::array<ProgramAction, kLastSignal + 1> program_actions;
std::atomic<long> owner{0};  // the process whose actions those are; 0 until ours are installed
std::atomic<KernelMask> interrupting{0};  // as chosen by siginterrupt()
thread_local constinit FaultingThread faulter{};

bool is_function(sighandler_t handler) { return handler != SIG_DFL && handler != SIG_IGN; }

sighandler_t as_plain(void (*handler)(int, siginfo_t*, void*)) {
  return reinterpret_cast<sighandler_t>(reinterpret_cast<void*>(handler));
}

Delivery delivery_of(int signal, const KernelAction& action, const ucontext_t& context) {
  KernelMask mask = (mask_at_arrival(context) | action.mask) & ~mask_of(SIGSEGV);
  if ((action.flags & SA_NODEFER) == 0) mask |= mask_of(signal);
  return {signal, action.handler, (action.flags & SA_ONSTACK) != 0, mask};
}

// For a thread that nothing has told us of, or that has removed its stack past our hooks.
void ensure_signal_stack(ucontext_t& context) {
  if (context.uc_stack.ss_size != 0) return;
  if (const SignalStack* stack = SignalStack::ensure()) context.uc_stack = stack->for_kernel();
}

void call_in_place(int signal, siginfo_t* info, void* context) {
  const sighandler_t handler = program_actions[signal].get().handler;
  if (!is_function(handler)) return;
  reinterpret_cast<decltype(&call_in_place)>(reinterpret_cast<void*>(handler))(signal, info,
                                                                               context);
}

// Runs with every signal but SIGSEGV blocked.
void on_signal(int signal, siginfo_t* info, void* raw_context) {
  if (!IS_CALLED_BY_KERNEL(raw_context)) return call_in_place(signal, info, raw_context);
  auto* context = static_cast<ucontext_t*>(raw_context);
  ensure_signal_stack(*context);
  const Delivery delivery = delivery_of(signal, program_actions[signal].get(), *context);
  if (!defer(delivery, *info, *context)) deliver(delivery, info, context);
}

// Does what the kernel would have done without us.
__attribute__((noinline)) void pass_on_segv(siginfo_t* info, ucontext_t* context,
                                            bool is_called_by_kernel) {
  if (const std::optional<Delivery> deferred = take_deferred(*info, *context)) {
    return deliver(*deferred, info, context);
  }
  const KernelAction action = program_actions[SIGSEGV].get();
  const bool was_sent = info->si_code <= 0;
  if (action.handler == SIG_IGN && was_sent) return;
  if (!is_function(action.handler) ||
      (!was_sent && HandlerMask::is_crash_in_hand(context->uc_sigmask))) {
    return crash(info, context);
  }
  if (!is_called_by_kernel) return call_in_place(SIGSEGV, info, context);
  if ((action.flags & SA_RESETHAND) != 0) program_actions[SIGSEGV].set({});
  deliver(delivery_of(SIGSEGV, action, *context), info, context);
}

// False if the signal is not the pager's. The kernel gives a handler fresh floating-point state and
// puts back the thread's, so only errno is left to keep.
bool serve(const siginfo_t& info, const ucontext_t& context) {
  const sys::KeepErrno keep;
  if (serve_growth_timer(info)) return true;
  if (info.si_code <= 0 || !is_managed(info.si_addr)) return false;
  require_registered();
  std::optional<Access> access;
  if (const std::optional<bool> wrote = was_write(context)) {
    access = *wrote ? Access::kWrite : Access::kRead;
  }
  bool served = false;
  require(process().residency.fault(address_of(info.si_addr), access, faulter, served));
  return served;
}

// Runs with every signal blocked, cancellation included, since it takes the engine's lock.
void on_fault(int, siginfo_t* info, void* raw_context) {
  auto* context = static_cast<ucontext_t*>(raw_context);
  ensure_signal_stack(*context);
  if (!serve(*info, *context)) pass_on_segv(info, context, IS_CALLED_BY_KERNEL(raw_context));
}

// Few other programs handle SIGURG at all, and Go's runtime does it in just this way.
bool is_from_go(int signal, const KernelAction& action) {
  constexpr unsigned long kFlags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  constexpr KernelMask kStandardSignals = mask_of(kCancelSignal) - 1;
  return signal == SIGURG && (action.flags & kFlags) == kFlags &&
         (action.mask & kStandardSignals) == kStandardSignals;
}

// The action that the kernel gets in place of the program's.
KernelAction stand_in_for(int signal, KernelAction action) {
  // The child of a vfork shares our memory, and sets handlers that are not its parent's.
  if (!is_function(action.handler) || action.handler == as_plain(on_signal) ||
      signal == kCancelSignal || signal == kSetuidSignal || is_vfork_child()) {
    action.mask &= ~mask_of(SIGSEGV);
    return action;
  }
  if (is_from_go(signal, action)) leave_handlers_on_our_stacks();
  program_actions[signal].set(action);
  return {as_plain(on_signal), action.flags | SA_SIGINFO, action.restorer, kAllButFaults};
}

// SA_RESETHAND takes away the stand-in's handler, and leaves its flags and mask.
KernelAction as_program_set_it(KernelAction found, const KernelAction& kept) {
  const bool is_stand_in = found.handler == as_plain(on_signal);
  if (!is_stand_in && found.mask != kAllButFaults) return found;
  if (is_stand_in) found.handler = kept.handler;
  if ((kept.flags & SA_SIGINFO) == 0) found.flags &= ~static_cast<unsigned long>(SA_SIGINFO);
  found.mask = kept.mask;
  return found;
}

// Both fail as libc does. Only libc's adds the code to which a handler returns.
using Setter = int (*)(int signal, const KernelAction* action, KernelAction* old);
int set_by_libc(int signal, const KernelAction* action, KernelAction* old);
int set_by_kernel(int signal, const KernelAction* action, KernelAction* old) {
  return static_cast<int>(
      sys::gate(SYS_rt_sigaction, long{signal}, action, old, sizeof(KernelMask)));
}

int change_action(Setter set, int signal, const KernelAction* action, KernelAction& old) {
  if (signal < 1 || signal > kLastSignal) return fail(EINVAL);
  if (owner == 0) return set(signal, action, &old);
  const KernelAction kept = program_actions[signal].get();
  if (signal == SIGSEGV) {
    if (action != nullptr && !is_vfork_child()) program_actions[signal].set(*action);
    old = kept;
    return 0;
  }
  const KernelAction stand_in = action != nullptr ? stand_in_for(signal, *action) : KernelAction{};
  if (set(signal, action != nullptr ? &stand_in : nullptr, &old) != 0) return -1;
  old = as_program_set_it(old, kept);
  return 0;
}

// For a handler that has reached the kernel past our hooks.
void stand_in_for_installed(int signal) {
  KernelAction found{};
  if (set_by_kernel(signal, nullptr, &found) != 0 || !is_function(found.handler)) return;
  const KernelAction stand_in = stand_in_for(signal, found);
  set_by_kernel(signal, &stand_in, nullptr);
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
  return change_action(set_by_libc, signal, &action, old) == 0 ? old.handler : SIG_ERR;
}

}  // namespace

HOOK(int, sigaction, (int signal, const Action* action, Action* old)) {
  const KernelAction wanted = action != nullptr ? for_kernel(*action) : KernelAction{};
  KernelAction previous{};
  if (change_action(set_by_libc, signal, action != nullptr ? &wanted : nullptr, previous) != 0) {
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
  if (NEXT(sigaction)(signal, action != nullptr ? &wanted : nullptr, &previous) != 0) return -1;
  *old = for_kernel(previous);
  return 0;
}

}  // namespace

long set_kernel_action(int signal, const KernelAction* action, KernelAction* old,
                       std::size_t size) {
  if (size != sizeof(KernelMask)) return fail(EINVAL);
  const KernelAction wanted = action != nullptr ? *action : KernelAction{};
  KernelAction previous{};
  if (change_action(set_by_kernel, signal, action != nullptr ? &wanted : nullptr, previous) != 0) {
    return -1;
  }
  if (old != nullptr) *old = previous;
  return 0;
}

#define HOOK_SIGNAL(name, flags)                                                           \
  HOOK(sighandler_t, name, (int signal, sighandler_t handler)) {                           \
    return owner != 0 ? set_handler(signal, handler, flags) : NEXT(name)(signal, handler); \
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
  if (owner == 0) return NEXT(sigset)(signal, handler);
  KernelAction old{};
  if (change_action(set_by_libc, signal, nullptr, old) != 0) return SIG_ERR;
  if (signal == SIGSEGV) return handler == SIG_HOLD ? old.handler : set_handler(signal, handler, 0);
  const sighandler_t result = NEXT(sigset)(signal, handler);
  stand_in_for_installed(signal);
  return result == as_plain(on_signal) ? old.handler : result;
}

HOOK(int, sigignore, (int signal)) { return set_handler(signal, SIG_IGN, 0) == SIG_ERR ? -1 : 0; }

void install_signal_handlers() {
  KernelAction earlier{};
  const KernelAction ours{as_plain(on_fault), SA_SIGINFO | SA_ONSTACK | SA_RESTART, nullptr,
                          kAllButFaults | mask_of(SIGSEGV)};
  set_by_libc(SIGSEGV, &ours, &earlier);
  program_actions[SIGSEGV].set(earlier);
  own_signals_in_child();
  // Other libraries' constructors have run before ours.
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    if (signal != SIGSEGV) stand_in_for_installed(signal);
  }
  open_inherited_mask();
}

bool is_vfork_child() { return sys::call(SYS_getpid) != owner; }

void own_signals_in_child() {
  if (job_reference() != nullptr) owner = sys::call(SYS_getpid);
}

}  // namespace ebbtide::preload
