// The verbs of userfaultfd, in the one mode that needs no privilege and no thread: a touch of a
// missing or write-protected base page raises SIGBUS, and a system call on one fails with EFAULT.
// All are signal-safe, and return a negative errno on failure.
#pragma once

#include "platform/descriptor.hpp"

namespace ebbtide::sys {

// Needs Linux 5.11. The descriptor acts on the process that opened it, even from a child.
long open_userfaults(Descriptor& file);
// For private anonymous memory.
long watch_userfaults(Descriptor& file, Range range);
// Fills missing base pages, each in one step. Returns how many bytes, which may be too few.
long fill_missing(Descriptor& file, Range range, const std::byte* from, bool is_writable);
long set_writable(Descriptor& file, Range range, bool is_writable);

}  // namespace ebbtide::sys
