// A fault whose signal is blocked kills the process, so the reserved signals leave every mask.
// All of this is signal-safe.
#pragma once

#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <optional>

#include "platform/signals.hpp"

namespace ebbtide::preload {

// Does what sigprocmask() does, by way of `next`. The program reads back what it set.
using MaskSetter = int (*)(int how, const sigset_t* mask, sigset_t* old);
int change_mask(MaskSetter next, int how, const sigset_t* mask, sigset_t* old);
// The same for a trapped call, whose context holds the mask. False if `how` is not valid.
// The trap then delivers any signal that was held.
bool change_mask_in(ucontext_t& context, int how, KernelMask mask);

// A copy of a mask that the program passes in, which may be null, without the reserved signals.
class MaskWithoutReserved {
 public:
  explicit MaskWithoutReserved(const sigset_t* mask);
  const sigset_t* get() const { return given_ ? &copy_ : nullptr; }

 private:
  sigset_t copy_{};
  bool given_;
};

// The same, for a call such as sigsuspend() that sets the mask while it waits. A handler that ends
// the wait starts from this mask, though its context shows the earlier one.
class WaitMask : public MaskWithoutReserved {
 public:
  explicit WaitMask(const sigset_t* mask);
  WaitMask(const WaitMask&) = delete;
  WaitMask& operator=(const WaitMask&) = delete;
  ~WaitMask();
};

// The thread's mask when a signal came. Call it once for each signal.
KernelMask mask_at_arrival(ucontext_t& context);
// For a signal of ours. If it has come at the end of such a wait, the wait's mask stays in force
// for the program's signal that is to follow.
void put_back_wait_mask(ucontext_t& context);

// The mask that the program has last set for the main thread, which must not have ended. Jumps and
// handlers may have changed it since.
KernelMask blocked_by_main_thread();

// The reserved signals that the program believes this thread to block.
KernelMask seemingly_blocked();
// For a new program or thread, which may start with them blocked, or with its creator's belief.
void unblock_inherited_signals(KernelMask creators = 0);
// Keeps a reserved signal that was sent to a thread which seems to block it, until it no longer
// does.
bool hold_if_blocked(const siginfo_t& info, const ucontext_t& context);
// Gives up one such signal that the thread no longer seems to block.
std::optional<siginfo_t> take_unblocked_signal();
// For the child of a fork, which inherits no pending signal, and whose only thread is its main one.
void restart_masks_in_child();

// Sets the mask for one of the program's handlers.
//
// While its handler of a crash runs, the kernel would block the signal, and so end a handler that
// crashes in turn. An unused signal is blocked in its place, which a jump out of the handler undoes
// just as it would have undone the real one.
class HandlerMask {
 public:
  HandlerMask(int signal, KernelMask mask);
  HandlerMask(const HandlerMask&) = delete;
  HandlerMask& operator=(const HandlerMask&) = delete;
  ~HandlerMask();

  // Whether the code that had this mask was in the program's handler of that signal.
  static bool is_handling_crash(int signal, const sigset_t& interrupted);

 private:
  KernelMask handled_crashes_;
  KernelMask seemed_blocked_;
  KernelMask last_set_;
  std::optional<KernelMask> wait_mask_;
};

}  // namespace ebbtide::preload
