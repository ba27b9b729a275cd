// A thread can fill memory that it mapped long ago without making any call, and faster than a disk
// takes frames away. So each thread has a timer on its own processor time. When that fires, a
// thread that has touched new memory measures the process, and waits until there is room.
//
// The timer's signal is SIGSEGV, which the program cannot block. It is used only where the launcher
// has seen that such timers fire between system calls, so that none is interrupted.
#pragma once

#include <csignal>

namespace ebbtide::preload {

// Starts the timer of the calling thread, which libc must have made. It does nothing if the thread
// has or had one, or if the process has not joined yet. Signal-safe.
void start_growth_timer();
// For a thread that is ending, or is one of the engine's. Its timer is not started again.
void stop_growth_timer();
// These surround a fork, which holds the residency lock while it waits for libc's allocator. A
// thread that the timer interrupts in that allocator must not wait for the residency lock in turn.
void suspend_growth_timers();
void resume_growth_timers();
// For the child of a fork, which inherits no timer.
void restart_growth_timer();

// These two are for the SIGSEGV handler.
bool is_growth_timer(const siginfo_t& signal);
void serve_growth_timer();

}  // namespace ebbtide::preload
