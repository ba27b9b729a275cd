// A fault with SIGSEGV blocked kills the process, so that signal is taken out of every mask.
#pragma once

#include <ucontext.h>

#include <csignal>
#include <cstdint>
#include <optional>

namespace ebbtide::preload {

// A mask as the kernel takes it.
using KernelMask = std::uint64_t;
constexpr KernelMask mask_of(int signal) { return KernelMask{1} << (signal - 1); }

// glibc's own signals. Its setuid() waits until every thread has handled the second.
inline constexpr int kCancelSignal = 32, kSetuidSignal = 33;
inline constexpr KernelMask kUnblockable = mask_of(SIGKILL) | mask_of(SIGSTOP);
inline constexpr KernelMask kAllButFaults =
    ~(kUnblockable | mask_of(SIGSEGV) | mask_of(kSetuidSignal));

// The mask in a signal's context has only this part.
KernelMask kernel_part(const sigset_t& mask);
void set_kernel_part(sigset_t& mask, KernelMask bits);
// These return the mask that the thread had.
KernelMask set_kernel_mask(KernelMask mask);
KernelMask block_signals(KernelMask mask);

// A copy of a mask that the program passes in, which may be null, without SIGSEGV.
class OpenMask {
 public:
  explicit OpenMask(const sigset_t* mask);
  const sigset_t* get() const { return given_ ? &copy_ : nullptr; }

 private:
  sigset_t copy_{};
  bool given_;
};

// The same, for a call such as sigsuspend() that sets the mask while it waits. A handler that ends
// the wait starts from this mask, though its context shows the earlier one.
class WaitMask : public OpenMask {
 public:
  explicit WaitMask(const sigset_t* mask);
  WaitMask(const WaitMask&) = delete;
  WaitMask& operator=(const WaitMask&) = delete;
  ~WaitMask();
};

// The thread's mask when a signal came. Call it once for each signal.
KernelMask mask_at_arrival(const ucontext_t& context);

void open_inherited_mask();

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

  static bool is_crash_in_hand(const sigset_t& interrupted);

 private:
  bool handled_crash_;
  bool believed_blocked_;
  std::optional<KernelMask> wait_mask_;
};

}  // namespace ebbtide::preload
