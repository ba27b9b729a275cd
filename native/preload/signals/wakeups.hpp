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
#include <cstdint>

#include "platform/signals.hpp"

namespace ebbtide::preload {

// Whether the signal was sent to the whole process, and has come to a thread other than the main
// one.
bool has_missed_main_thread(const siginfo_t& info);
// Call it after that signal's handler, since Python's main thread waits on unless that has run.
void wake_main_thread(int signal);
// For the SIGSEGV handler, since that signal is how the main thread is woken.
bool is_wakeup(const siginfo_t& info);

// Counts those signals, for code that no wakeup can reach, as between a trap's attempts at a call.
std::uint32_t missed_signals();
// Whether one has come since that count which would end a wait of this thread's, under this mask.
bool missed_an_interruption(std::uint32_t count, KernelMask mask);

// For the handler of a wakeup or a timer. It ends the interrupted call as the program's signal
// asks.
void end_wait_for_program(ucontext_t& context);

}  // namespace ebbtide::preload
