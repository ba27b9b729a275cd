// Runs one of the program's signal handlers as the kernel would have: on the stack that the
// program chose, with the mask that it asked for, and with no sign of our own signal stack.
#pragma once

#include <ucontext.h>

#include "platform/signals.hpp"

namespace ebbtide::preload {

struct Delivery {
  int signal;
  sighandler_t handler;
  bool wants_signal_stack;
  bool restarts_calls;
  KernelMask mask;  // while the handler runs
};

// Both are for a handler of ours that the kernel has started with the program's signals blocked.
// deliver() may return from the signal directly, instead of to its caller.
void deliver(const Delivery& delivery, siginfo_t* info, ucontext_t* context);
// Makes the process die of this signal when our handler returns.
void crash(siginfo_t* info, ucontext_t* context);

// Where calls are not trapped, Go's runtime asks the kernel for a thread's signal stack, finds
// ours, and requires that its handlers run there.
void leave_handlers_on_our_stacks();

}  // namespace ebbtide::preload
