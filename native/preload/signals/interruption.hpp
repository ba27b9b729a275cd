// Lets the handler of a trap make the call itself, and be interrupted as the call would have been.
//
// The program's handlers never run on top of ours. A signal ends the call as it does in the kernel,
// the trap cleans up, and its own frame then becomes that signal's. So a handler sees the program's
// registers and stack, and may jump out or be cancelled without leaving a pin behind.
//
// All of this is signal-safe and takes no lock.
#pragma once

#include <optional>

#include "preload/signals/delivery.hpp"
#include "preload/support/dispatch.hpp"

namespace ebbtide::preload {

class Interruption {
 public:
  // Makes a call with this mask. Returns the kernel's result or kRestart. Once a signal has come,
  // it makes no more calls.
  long call(long number, const Words& words, KernelMask mask);
  // Whether that signal would have ended a wait, had it come a little later.
  bool ends_waits() const { return delivery_ && !delivery_->restarts_calls; }
  // The last step of a trap, whose frame this is. It may not return.
  void deliver_if_any(siginfo_t* info, ucontext_t* context) const;

  // For a signal that has just come. True if it has interrupted such a call, which then owns it.
  static bool take(const Delivery& delivery, const siginfo_t& info, ucontext_t& context);

 private:
  std::optional<Delivery> delivery_;
  siginfo_t info_{};
};

}  // namespace ebbtide::preload
