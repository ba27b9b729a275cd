// The program's signal actions. The kernel knows only our handlers, and the program's are kept
// here, so that each can be deferred (deferral.hpp) and run on the right stack (delivery.hpp).
// The reserved signals belong to the engine: the program's own handlers get only the real crashes.
//
// All of this is signal-safe and takes no lock.
#pragma once

#include <ucontext.h>

#include "platform/signals.hpp"

namespace ebbtide::preload {

inline constexpr int kLastSignal = 64;

// Sets the kernel's action, by way of libc or not, and fails as libc does. Only libc adds the code
// to which a handler returns.
using ActionSetter = int (*)(int signal, const KernelAction* action, KernelAction* old);
using SignalHandler = void (*)(int signal, siginfo_t* info, void* context);

// Call this once, at startup. `on_fault` runs with every signal but SIGSYS blocked, cancellation
// included. `on_trap` gets SIGSYS, and may fault.
void take_over_signals(ActionSetter set_by_libc, SignalHandler on_fault, SignalHandler on_trap);
bool has_taken_over_signals();

// Does what sigaction() does, as far as the program can tell. `action` and `old` may be null.
int change_action(ActionSetter set, int signal, const KernelAction* action, KernelAction* old);
// Takes over a handler that has reached the kernel without passing our hooks.
void wrap_installed_handler(int signal);
// Whether this is the handler that the kernel has in place of the program's.
bool is_wrapper(sighandler_t handler);

// The rest is for those two handlers.

// Gives a signal stack to a thread that we have not seen, or that has removed ours by a raw call.
void ensure_signal_stack(ucontext_t& context);
// Does what the kernel would have done with a reserved signal that is not the engine's.
void pass_on(siginfo_t* info, ucontext_t* context, bool is_called_by_kernel);

}  // namespace ebbtide::preload
