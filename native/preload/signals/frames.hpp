// The frame that the kernel builds for a signal handler: reading it, and moving it to another
// stack. This is all that the signal code knows of the processor.
#pragma once

#include <ucontext.h>

#include <csignal>
#include <optional>

#include "base/units.hpp"
#include "platform/signals.hpp"
#include "platform/waits.hpp"

namespace ebbtide::preload {

// From the bottom, a frame holds the return address, the context, the siginfo and the vector
// registers on x86-64. On AArch64 it holds the siginfo, and the context with those registers.
#ifdef __x86_64__
inline constexpr std::size_t kBelowContext = sizeof(void*), kPushedByCall = sizeof(void*);
inline constexpr std::size_t kSmallestSignalStack = 2048;  // the kernel's MINSIGSTKSZ
#else
inline constexpr std::size_t kBelowContext = sizeof(siginfo_t), kPushedByCall = 0;
inline constexpr std::size_t kSmallestSignalStack = 5120;
#endif

// For a handler to ask whether the kernel called it, rather than another handler that chains to it.
#define IS_CALLED_BY_KERNEL(context) \
  (address_of(__builtin_dwarf_cfa()) - kPushedByCall == address_of(context) - kBelowContext)

// Gives nothing if the processor does not tell.
std::optional<bool> was_write(const ucontext_t& context);
// Whether the signal seems to have ended a system call with EINTR.
bool interrupted_a_system_call(const ucontext_t& context);
// The call that the thread is about to repeat, since a signal has interrupted it. On AArch64, a
// call that it is about to make for the first time looks the same.
sys::Wait wait_to_restart(const ucontext_t& context);
// Has that call fail with EINTR instead.
void interrupt_wait(ucontext_t& context);
// Where the kernel would start a frame on the interrupted stack, below its red zone.
Address free_stack_top(const ucontext_t& context);

// The frame of a handler that the kernel has started at the top of an alternate stack.
class SignalFrame {
 public:
  using Entry = void (*)(int, siginfo_t*, ucontext_t*, sighandler_t, KernelMask);

  SignalFrame(siginfo_t* info, ucontext_t* context, Range stack);

  Address start() const { return range_.start; }
  // The same frame as it would lie below `top`. Nothing is copied yet.
  SignalFrame below(Address top) const;
  void copy_to(const SignalFrame& other) const;
  // Calls `entry` on this frame as the kernel would, so that its return ends the signal and
  // unwinders find their way through.
  [[noreturn]] void enter(Entry entry, int signal, sighandler_t handler, KernelMask mask) const;

 private:
  Range range_;
  Address info_;
  Address context_;
};

}  // namespace ebbtide::preload
