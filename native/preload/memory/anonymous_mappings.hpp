// The mmap() family for the zone, with the kernel's results. Each call returns what the system call
// would: an address, zero or a negative errno.
//
// Ranges are whole base pages, start in the zone and are not empty. Each call takes the regions
// lock with every signal blocked, and may then take the pool lock and the residency lock. None uses
// malloc or starts a thread, since allocators call them under their own locks.
#pragma once

#include <optional>

#include "preload/memory/regions.hpp"

namespace ebbtide::preload::anonymous {

// Places a paged mapping, at the hint or soon after it if that lies in the zone. Gives nothing if
// the mapping is too large, and is better left to the kernel.
std::optional<Address> map(Address hint, std::size_t size, int protection);
// With MAP_FIXED or MAP_FIXED_NOREPLACE. Unless `is_paged`, the kernel makes the mapping.
long map_fixed(Range range, const MapRequest& request, bool is_paged);
long unmap(Range range);
// A `key` of -1 stands for none.
long protect(Range range, int protection, int key);
long advise(Range range, int advice);
bool is_all_mapped(Range range);

// Where the range may go in remap(), when MREMAP_FIXED does not say.
enum class Destination : bool { kAnywhere, kOutsideArena };
// The arguments are valid. The source and a fixed target each lie in the zone or outside the arena.
long remap(Range from, std::size_t new_size, int flags, Address target,
           Destination destination = Destination::kAnywhere);

}  // namespace ebbtide::preload::anonymous
