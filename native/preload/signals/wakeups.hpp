// Has a signal of the program's end the wait that it would end without us. Two things interfere:
//
// - The kernel wakes the main thread for a signal to the process. But a thread that returns from a
//   fault just then takes the signal first, and the main thread goes back to waiting.
// - A timer of ours that expires during a call is delivered as the call ends, ahead of the signal
//   that has ended it. The kernel then restarts the call, as our action asks, and takes back the
//   mask of a call such as sigsuspend().
//
// All of this is signal-safe and takes no lock.
#pragma once

#include <ucontext.h>

#include <csignal>

#include "platform/signals.hpp"

namespace ebbtide::preload {

// For the handler of our timer. The program's signal, if there is one, follows as that returns.
void give_way_to_programs_signal(ucontext_t& context);

// The first steps for a signal that the program handles. If this returns true, it is all.
bool forward_to_main_thread(const siginfo_t& info, const KernelAction& action);
// Makes a forwarded signal look as it was sent, and ends a wait that was restarted too soon.
void finish_late_arrival(siginfo_t& info, const KernelAction& action, ucontext_t& context);

}  // namespace ebbtide::preload
