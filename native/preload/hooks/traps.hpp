// The handler of SIGSYS, which sees every system call that no hook has taken care of: libc's inner
// calls, the loader's, and those made by inline assembly (support/dispatch.hpp).
//
// Most calls name no managed memory, and the thread then makes them itself. For the others the
// handler readies the memory and makes the call (signals/interruption.hpp). It runs with faults
// allowed, and takes the locks that the hook of the same call would take. It takes none for a call
// that is made with faults blocked, as the engine's are.
#pragma once

#include <csignal>

#include "preload/support/dispatch.hpp"

namespace ebbtide::preload {

#ifdef __x86_64__
inline constexpr bool kCanTrapCalls = true;
#else
inline constexpr bool kCanTrapCalls = false;
#endif

// For the constructor, once on_trap() is in place. False if the kernel or the processor cannot.
bool start_trapping();
void on_trap(int signal, siginfo_t* info, void* context);

// A trapped transfer goes through its hook, which must then reach the kernel by way of the trap.
class Trap;
extern thread_local constinit Trap* transferring_trap;
// Returns as libc does.
long continue_transfer(Trap& trap, Words words);

// Gives a callable by which a hook makes one call of a transfer, on memory that is ready.
template <class Result, class... Parameters>
auto transferring(Result (*function)(Parameters...)) {
  return [function](Parameters... arguments) -> Result {
    if (transferring_trap == nullptr) return untrapped(function)(arguments...);
    return static_cast<Result>(continue_transfer(*transferring_trap, {sys::word(arguments)...}));
  };
}
#define TRANSFER(name) ::ebbtide::preload::transferring(NEXT(name))

}  // namespace ebbtide::preload
