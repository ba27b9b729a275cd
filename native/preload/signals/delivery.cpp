#include "preload/signals/delivery.hpp"

#include <atomic>

#include "preload/engine/arena.hpp"
#include "preload/engine/paged_stack.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/support/dispatch.hpp"

namespace ebbtide::preload {
namespace {

std::atomic<bool> handlers_stay_on_our_stacks;

// The kernel sets the thread's signal stack from the context as the handler returns. The handler
// may have been resumed by another thread than the one that started it.
void restore_signal_stack(ucontext_t& context, SignalStack& at_start) {
  SignalStack* now = SignalStack::ensure();
  SignalStack& stack = now != nullptr ? *now : at_start;
  if (!stack.program_stack.is(context.uc_stack)) {
    // We may still be running on the stack that this arms again.
    sys::set_signal_mask(kAllButFaults);
    stack.program_stack.set(context.uc_stack);
  }
  context.uc_stack = stack.for_kernel();
}

// Its arguments all come in registers, since a fault may overwrite the stack that we have left.
void run_handler(int signal, siginfo_t* info, ucontext_t* context, sighandler_t handler,
                 KernelMask mask) {
  SignalStack* stack = SignalStack::find(context->uc_stack);
  if (stack != nullptr) context->uc_stack = stack->program_stack.begin_handler();
  {
    const DeferralSuspended suspended;
    const CallsTrapped trapped;
    const HandlerMask handler_mask(signal, mask);
    keep_own_stack();  // the kernel reads the frame back from it
    // The kernel passes all three, with SA_SIGINFO or without.
    reinterpret_cast<void (*)(int, siginfo_t*, void*)>(reinterpret_cast<void*>(handler))(
        signal, info, context);
  }
  set_kernel_part(context->uc_sigmask, kernel_part(context->uc_sigmask) & ~kReservedSignals);
  if (stack != nullptr) restore_signal_stack(*context, *stack);
  if (pages_all_memory()) return_from_signal(context);
}

// The frame must leave our stack, whose top the next fault overwrites. Returns if it does not fit.
void run_on_programs_stack(SignalStack& ours, const Delivery& delivery, siginfo_t* info,
                           ucontext_t* context) {
  const Range theirs = ours.program_stack.range();
  const Address top = free_stack_top(*context);
  const bool is_nested = ours.program_stack.is_in_use_at(top);
  const bool enters = delivery.wants_signal_stack && !theirs.empty() && !is_nested;
  const SignalFrame frame(info, context, ours.range());
  const SignalFrame moved = frame.below(enters ? theirs.end() : top);
  if ((enters || is_nested) && !theirs.contains(moved.start())) return;
  if (is_managed(bytes_at(moved.start()))) sys::set_signal_mask(kAllButFaults);
  ours.is_moving_frame = true;
  frame.copy_to(moved);
  ours.is_moving_frame = false;
  moved.enter(run_handler, delivery.signal, delivery.handler, delivery.mask);
}

bool must_move(const SignalStack& stack, const Delivery& delivery, const ucontext_t* context) {
  return stack.range().contains(address_of(context)) &&
         !stack.range().contains(free_stack_top(*context)) &&
         !(delivery.wants_signal_stack && handlers_stay_on_our_stacks);
}

}  // namespace

void deliver(const Delivery& delivery, siginfo_t* info, ucontext_t* context) {
  SignalStack* stack = SignalStack::find(context->uc_stack);
  if (stack == nullptr || !(stack->is_moving_frame || must_move(*stack, delivery, context))) {
    run_handler(delivery.signal, info, context, delivery.handler, delivery.mask);
    return;
  }
  if (!stack->is_moving_frame) run_on_programs_stack(*stack, delivery, info, context);
  // The program's stack has no room for a frame, which the kernel would answer in the same way.
  *info = {};
  info->si_signo = SIGSEGV;
  info->si_code = SI_KERNEL;
  crash(info, context);
}

void crash(siginfo_t* info, ucontext_t* context) {
  sys::set_signal_mask(~KernelMask{0});
  sys::set_signal_action(info->si_signo, {SIG_DFL, 0, nullptr, 0});
  set_kernel_part(context->uc_sigmask, ~mask_of(info->si_signo));
  // Returning would repeat the fault, but not if another thread has since allocated that page.
  sys::raise_signal(info->si_signo, *info);
}

void leave_handlers_on_our_stacks() { handlers_stay_on_our_stacks = true; }

}  // namespace ebbtide::preload
