// Memory that the kernel or a device goes on using by its physical address. Moving its frame would
// send their reads and writes to some other block, silently. Where we see the registration, the
// memory is wired. Where we could not see it, the facility is refused, unless the user allows it.
#pragma once

#include <sys/uio.h>

namespace ebbtide::preload {

// False, with errno set and a message, for a facility that must not be used. A probe gets no
// message, since its caller has a fallback.
bool may_use(const char* facility, int refusal, bool is_probe = false);
// The same for a path, which may be that of such a device.
bool may_open(const char* path);
// Wires the buffers that are registered with an io_uring.
bool wire_ring_buffers(const iovec* buffers, unsigned count);

}  // namespace ebbtide::preload
