// Syscall User Dispatch: the kernel turns each system call of a thread into a SIGSYS, unless the
// call is made from one small range of exempt code, or the thread's selector byte lets it pass.
// This is that code, and all that the preload knows of the registers of a call. It is for x86-64
// only; elsewhere start_dispatch() fails.
//
// All of this is signal-safe and takes no lock.
#pragma once

#include <ucontext.h>

#include <atomic>
#include <csignal>
#include <cstdint>
#include <utility>

#include "base/units.hpp"
#include "platform/signals.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

inline constexpr int kSetDispatch = 59;  // the option of prctl(), which older headers lack

// For the constructor, once SIGSYS has its handler. Threads and children inherit it by way of
// TrappedCall::make_with_child(), and an exec ends it.
bool start_dispatch();
void stop_dispatch_in_thread();
bool is_dispatched(const siginfo_t& info);

// The call that a SIGSYS has interrupted. One of the last four functions must be called.
class TrappedCall {
 public:
  explicit TrappedCall(ucontext_t& context);

  long number() const { return number_; }
  const Words& words() const { return words_; }
  const void* site() const;
  Address stack_pointer() const;
  ucontext_t& context() const { return context_; }

  // Has the thread make the call itself once the handler has returned, on its own stack and with
  // its own mask. False if there are too many call sites for that.
  [[nodiscard]] bool make_in_place();
  // The same for a call that starts a thread or a process, whose calls are then trapped too.
  [[nodiscard]] bool make_with_child();
  void finish(long result);
  // Has the thread come to the call again.
  void repeat();

 private:
  ucontext_t& context_;
  long number_ = 0;
  Words words_{};
};

// If a signal came during a call that was made in place, this makes its context show the call's own
// site. libc's cancellation and the program's handlers go by that address.
void show_call_site(siginfo_t& info, ucontext_t& context);

// Ends a handler whose frame is the kernel's, without the trap that libc's way would cost.
[[noreturn]] void return_from_signal(ucontext_t* context);

// A call that a handler makes in the program's name. The program's mask is in force for just as
// long as the call lasts.
struct OpenCall {
  long number;
  Words words;
  KernelMask mask_during;
  KernelMask mask_after;
  void* owner;
};
// The result if a signal came before the call, or is to restart it. The kernel uses the same value.
inline constexpr long kRestart = -512;
long make_open_call(OpenCall& call);
// For a handler. If it has interrupted an open call, that ends at once when the handler returns.
OpenCall* close_open_call(ucontext_t& context);

// The values are the kernel's.
enum class Selector : std::uint8_t { kPass, kTrap };
extern thread_local constinit Selector selector __asm__("ebbtide_selector");

// Surrounds one of the program's handlers, which may have interrupted an untrapped function.
class CallsTrapped {
 public:
  CallsTrapped() = default;
  CallsTrapped(const CallsTrapped&) = delete;
  CallsTrapped& operator=(const CallsTrapped&) = delete;
  ~CallsTrapped() { selector = before_; }

 private:
  Selector before_ = std::exchange(selector, Selector::kTrap);
};

// Only libc's functions run untrapped, since another library's wrapper may do anything. The size is
// 0 without dispatch, and once threads share a selector.
inline constinit Address untrappable_start = 0;
inline constinit std::atomic<std::size_t> untrappable_size{0};

extern "C" __attribute__((visibility("hidden"))) long call_untrapped(
    long, long, long, long, long, long, void* function) __asm__("ebbtide_call_untrapped");

// Gives a callable that saves `function` the cost of its traps. The function must hand the kernel
// no memory that may be paged out, and must not call the program back. It may be trapped even so.
template <class Result, class... Parameters>
auto untrapped(Result (*function)(Parameters...)) {
  return [function](Parameters... arguments) __attribute__((always_inline)) -> Result {
    void* code = reinterpret_cast<void*>(function);
    if (address_of(code) - untrappable_start >= untrappable_size.load(std::memory_order_relaxed)) {
      return function(arguments...);
    }
    const Words words{sys::word(arguments)...};
    return (Result)call_untrapped(words[0], words[1], words[2], words[3], words[4], words[5], code);
  };
}
#define UNTRAPPED(name) ::ebbtide::preload::untrapped(NEXT(name))

}  // namespace ebbtide::preload
