// Running one of the program's signal handlers as the kernel would have: on the stack that the
// program chose, with the mask that it asked for, and with no sign of our own signal stack.
#pragma once

#include <ucontext.h>

#include "preload/signal_masks.hpp"

namespace ebbtide::preload {

struct Delivery {
  int signal;
  sighandler_t handler;
  bool wants_signal_stack;
  KernelMask mask;  // while the handler runs
};

// Both are for a handler of ours that the kernel has started with the program's signals blocked.
// This one may end the signal itself, without returning.
void deliver(const Delivery& delivery, siginfo_t* info, ucontext_t* context);
// The process ends by SIGSEGV when that handler returns.
void crash(siginfo_t* info, ucontext_t* context);

// Go's runtime asks the kernel directly for a thread's signal stack, finds ours, and insists that
// its handlers run there.
void leave_handlers_on_our_stacks();

}  // namespace ebbtide::preload
