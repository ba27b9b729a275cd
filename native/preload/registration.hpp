// Memory that the kernel or a device goes on using by its physical address. Moving its frame would
// send their reads and writes to some other block, silently. Where we see the registration, the
// memory is wired. Where we could not, the way there is closed, unless the user vouches for it.
#pragma once

#include <sys/uio.h>

namespace ebbtide::preload {

// False, with errno set and a message, for a facility that must not be used. A mere probe, whose
// maker will do without, gets no message.
bool may_use(const char* facility, int refusal, bool is_probe = false);
bool may_open(const char* path);
// Wires the buffers that are registered with an io_uring.
bool wire_ring_buffers(const iovec* buffers, unsigned count);

}  // namespace ebbtide::preload
