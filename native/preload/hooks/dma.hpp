// Memory that the kernel or a device goes on using by its physical address. Moving its frame would
// send their reads and writes to some other block, silently. Where we see the registration, the
// memory is wired. Where we could not see it, the facility is refused, unless the user allows it.
#pragma once

#include <sys/uio.h>

#include "preload/support/hook.hpp"

namespace ebbtide::preload {

// Whether the user allows these facilities, for buffers that the program has locked, registered or
// mapped itself. The process then pages less (process/fallback.hpp). Call this at startup too.
bool allow_dma_if_asked();
// False, with errno set and a message, for a facility that must not be used. A probe gets no
// message, since its caller has a fallback.
bool may_use(const char* facility, int refusal, bool is_probe = false);
// The same for a path, which may be that of such a device. To open an accelerator is allowed, and
// makes the process page less.
bool may_open(const char* path);
// Wires what the call would seal, or register with a userfaultfd. False, with errno set, if it
// cannot.
bool wire_for_kernel(long number, const Words& words);
// Wires the buffers that are registered with an io_uring.
bool wire_ring_buffers(const iovec* buffers, unsigned count);

}  // namespace ebbtide::preload
