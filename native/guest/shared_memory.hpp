// Shared memory cannot be paged, fills as fast as it is written, and shows in no figure that the
// keeper reads. So room is made when it is asked for, before the launcher can measure it.
#pragma once

#include <cstddef>

namespace ebbtide::guest {

// Before a shared, writable mapping of `size` bytes; `descriptor` is -1 if it is anonymous.
void expect_shared_memory(int descriptor, std::size_t size);

}  // namespace ebbtide::guest
