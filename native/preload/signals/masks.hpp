// A fault with SIGSEGV blocked kills the process, so that signal is taken out of every mask.
// All of this is signal-safe.
#pragma once

#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <optional>

#include "platform/signals.hpp"

namespace ebbtide::preload {

// Does what sigprocmask() does, by way of `next`. The program reads SIGSEGV back as it set it.
using MaskSetter = int (*)(int how, const sigset_t* mask, sigset_t* old);
int change_mask(MaskSetter next, int how, const sigset_t* mask, sigset_t* old);

// A copy of a mask that the program passes in, which may be null, without SIGSEGV.
class MaskWithoutSegv {
 public:
  explicit MaskWithoutSegv(const sigset_t* mask);
  const sigset_t* get() const { return given_ ? &copy_ : nullptr; }

 private:
  sigset_t copy_{};
  bool given_;
};

// The same, for a call such as sigsuspend() that sets the mask while it waits. A handler that ends
// the wait starts from this mask, though its context shows the earlier one.
class WaitMask : public MaskWithoutSegv {
 public:
  explicit WaitMask(const sigset_t* mask);
  WaitMask(const WaitMask&) = delete;
  WaitMask& operator=(const WaitMask&) = delete;
  ~WaitMask();
};

// The thread's mask when a signal came. Call it once for each signal.
KernelMask mask_at_arrival(const ucontext_t& context);

// For a new program or thread, which may start with SIGSEGV blocked.
void unblock_inherited_segv();

// Sets the mask for one of the program's handlers.
//
// While its SIGSEGV handler runs, the kernel would block the signal, and so end a handler that
// crashes in turn. An unused signal is blocked in its place, which a jump out of the handler undoes
// just as it would have undone the real one.
class HandlerMask {
 public:
  HandlerMask(int signal, KernelMask mask);
  HandlerMask(const HandlerMask&) = delete;
  HandlerMask& operator=(const HandlerMask&) = delete;
  ~HandlerMask();

  // Whether the code that had this mask was in the program's SIGSEGV handler.
  static bool is_handling_crash(const sigset_t& interrupted);

 private:
  bool handled_crash_;
  bool segv_seemed_blocked_;
  std::optional<KernelMask> wait_mask_;
};

}  // namespace ebbtide::preload
