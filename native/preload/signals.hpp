// The handlers that the kernel knows are ours. SIGSEGV belongs to the pager, and the program's own
// handler gets the real crashes. Its other handlers are kept aside too, so that each can be
// deferred (signal_deferral.hpp) and run on the right stack (signal_delivery.hpp).
#pragma once

#include "preload/signal_masks.hpp"

namespace ebbtide::preload {

void install_signal_handlers();
void own_signals_in_child();
// Whether this process runs in its parent's memory, or was made without the fork handlers.
bool is_vfork_child();

// What rt_sigaction takes, on x86-64 and AArch64 alike.
struct KernelAction {
  sighandler_t handler;
  unsigned long flags;
  void (*restorer)();
  KernelMask mask;
};
long set_kernel_action(int signal, const KernelAction* action, KernelAction* old, std::size_t size);

}  // namespace ebbtide::preload
