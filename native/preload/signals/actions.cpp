#include "preload/signals/actions.hpp"

#include <array>
#include <atomic>

#include "preload/engine/arena.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/signals/delivery.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/interruption.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/signals/wakeups.hpp"
#include "preload/support/dispatch.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

// Each change goes to a fresh entry, so that readers need no lock.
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

// For a reserved signal this is the program's action. For any other it is the last one that named a
// function. The kernel knows whether that still applies, and a signal that is already on its way
// always finds a function here.
constinit std::array<ProgramAction, kLastSignal + 1> program_actions;
std::atomic<bool> has_taken_over{false};

bool is_function(sighandler_t handler) { return handler != SIG_DFL && handler != SIG_IGN; }

sighandler_t as_plain(SignalHandler handler) {
  return reinterpret_cast<sighandler_t>(reinterpret_cast<void*>(handler));
}

Delivery delivery_of(int signal, const KernelAction& action, ucontext_t& context) {
  KernelMask mask = (mask_at_arrival(context) | action.mask) & ~kReservedSignals;
  if ((action.flags & SA_NODEFER) == 0) mask |= mask_of(signal);
  return {signal, action.handler, (action.flags & SA_ONSTACK) != 0,
          (action.flags & SA_RESTART) != 0, mask};
}

// For when another handler chains to ours, so that there is no frame to defer or to move.
void call_in_place(int signal, siginfo_t* info, void* context) {
  const sighandler_t handler = program_actions[signal].get().handler;
  if (!is_function(handler)) return;
  reinterpret_cast<SignalHandler>(reinterpret_cast<void*>(handler))(signal, info, context);
}

// The wrapper of all the program's handlers. It runs with all but the reserved signals blocked.
void on_signal(int signal, siginfo_t* info, void* raw_context) {
  if (!IS_CALLED_BY_KERNEL(raw_context)) return call_in_place(signal, info, raw_context);
  auto* context = static_cast<ucontext_t*>(raw_context);
  ensure_signal_stack(*context);
  const KernelAction action = program_actions[signal].get();
  if (!forward_to_main_thread(*info, action)) {
    finish_late_arrival(*info, action, *context);
    const Delivery delivery = delivery_of(signal, action, *context);
    if (!Interruption::take(delivery, *info, *context)) {
      show_call_site(*info, *context);
      if (!defer(delivery, *info, *context)) deliver(delivery, info, context);
    }
  }
  if (pages_all_memory()) return_from_signal(context);
}

// Few other programs handle SIGURG at all, and Go's runtime does it in just this way.
bool is_from_go(int signal, const KernelAction& action) {
  constexpr unsigned long kFlags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  constexpr KernelMask kStandardSignals = mask_of(kCancelSignal) - 1;
  return signal == SIGURG && (action.flags & kFlags) == kFlags &&
         (action.mask & kStandardSignals) == kStandardSignals;
}

// Keeps the program's action, and returns the one that the kernel gets in its place.
KernelAction wrap(int signal, KernelAction action) {
  // A cancellation must end a trapped call as any other signal does. libc's other handler may run
  // inside ours, and so must let none of the program's in.
  const bool is_libcs = signal == kSetuidSignal || (signal == kCancelSignal && !pages_all_memory());
  if (signal == kSetuidSignal) action.mask |= kAllButFaults;
  // The child of a vfork shares our memory, and sets handlers that are not its parent's.
  if (!is_function(action.handler) || is_wrapper(action.handler) || is_libcs || is_vfork_child()) {
    action.mask &= ~kReservedSignals;
    return action;
  }
  if (is_from_go(signal, action) && !pages_all_memory()) leave_handlers_on_our_stacks();
  program_actions[signal].set(action);
  // Any mapping may be a stack, and the kernel cannot write a frame to one that is paged out.
  const unsigned long flags = SA_SIGINFO | (pages_all_memory() ? SA_ONSTACK : 0);
  return {as_plain(on_signal), action.flags | flags, action.restorer, kAllButFaults};
}

// Turns the kernel's action back into the one that the program set. SA_RESETHAND may have taken
// away the wrapper, and left its flags and mask.
KernelAction unwrap(KernelAction found, const KernelAction& kept) {
  const bool is_wrapped = is_wrapper(found.handler);
  if (!is_wrapped && found.mask != kAllButFaults) return found;
  if (is_wrapped) found.handler = kept.handler;
  found.flags &= kept.flags | ~static_cast<unsigned long>(SA_SIGINFO | SA_ONSTACK);
  found.mask = kept.mask;
  return found;
}

}  // namespace

void take_over_signals(ActionSetter set_by_libc, SignalHandler on_fault, SignalHandler on_trap) {
  constexpr unsigned long kFlags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  const KernelAction for_faults{as_plain(on_fault), kFlags, nullptr, kAllButFaults | kFaultSignals};
  const KernelAction for_traps{as_plain(on_trap), kFlags | SA_NODEFER, nullptr, kAllButFaults};
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    if (!is_reserved(signal)) continue;
    KernelAction earlier{};
    set_by_libc(signal, signal == SIGSYS ? &for_traps : &for_faults, &earlier);
    program_actions[signal].set(earlier);
  }
  has_taken_over = true;
  // Other libraries' constructors have run before ours.
  for (int signal = 1; signal <= kLastSignal; ++signal) {
    if (!is_reserved(signal)) wrap_installed_handler(signal);
  }
  unblock_inherited_signals();
}

bool has_taken_over_signals() { return has_taken_over; }

int change_action(ActionSetter set, int signal, const KernelAction* action, KernelAction* old) {
  if (signal < 1 || signal > kLastSignal) return fail(EINVAL);
  // Both are copied here, because the program's may be paged out when the kernel needs them.
  KernelAction wanted = action != nullptr ? *action : KernelAction{};
  KernelAction previous{};
  const KernelAction kept = program_actions[signal].get();
  const bool wraps = has_taken_over;
  if (wraps && is_reserved(signal)) {
    if (action != nullptr && !is_vfork_child()) program_actions[signal].set(wanted);
    previous = kept;
  } else {
    if (wraps && action != nullptr) wanted = wrap(signal, wanted);
    if (set(signal, action != nullptr ? &wanted : nullptr, &previous) != 0) return -1;
    if (wraps) previous = unwrap(previous, kept);
  }
  if (old != nullptr) *old = previous;
  return 0;
}

void wrap_installed_handler(int signal) {
  const std::optional<KernelAction> found = sys::signal_action(signal);
  if (found && is_function(found->handler)) sys::set_signal_action(signal, wrap(signal, *found));
}

bool is_wrapper(sighandler_t handler) { return handler == as_plain(on_signal); }

void ensure_signal_stack(ucontext_t& context) {
  if (context.uc_stack.ss_size != 0) return;
  if (const SignalStack* stack = SignalStack::ensure()) context.uc_stack = stack->for_kernel();
}

void pass_on(siginfo_t* info, ucontext_t* context, bool is_called_by_kernel) {
  if (const std::optional<Delivery> deferred = take_deferred(*info, *context)) {
    return deliver(*deferred, info, context);
  }
  const int signal = info->si_signo;
  const KernelAction action = program_actions[signal].get();
  const bool was_sent = info->si_code <= 0;
  if (was_sent && (action.handler == SIG_IGN || hold_if_blocked(*info, *context))) return;
  if (!is_function(action.handler) ||
      (!was_sent && HandlerMask::is_handling_crash(signal, context->uc_sigmask))) {
    return crash(info, context);
  }
  if (!is_called_by_kernel) return call_in_place(signal, info, context);
  if ((action.flags & SA_RESETHAND) != 0) program_actions[signal].set({});
  const Delivery delivery = delivery_of(signal, action, *context);
  if (was_sent && Interruption::take(delivery, *info, *context)) return;
  show_call_site(*info, *context);
  deliver(delivery, info, context);
}

}  // namespace ebbtide::preload
