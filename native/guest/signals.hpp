// SIGSEGV belongs to the pager. The program's own handler is kept aside and gets the real crashes,
// and the signal is taken out of every mask, since a fault with it blocked kills the process.
#pragma once

#include <csignal>

namespace ebbtide::guest {

void install_fault_handler();
void own_signals_in_child();
// Whether this process runs in its parent's memory, or was made without the fork handlers.
bool is_vfork_child();

// A copy of a mask that the program passes in, which may be null, without SIGSEGV.
class OpenMask {
 public:
  explicit OpenMask(const sigset_t* mask);
  const sigset_t* get() const { return given_ ? &copy_ : nullptr; }

 private:
  sigset_t copy_{};
  bool given_;
};

}  // namespace ebbtide::guest
