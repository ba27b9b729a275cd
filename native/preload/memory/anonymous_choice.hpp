// Decides which of the program's new mappings are paged. Nothing here takes a lock of ours.
#pragma once

#include "preload/memory/regions.hpp"

namespace ebbtide::preload::anonymous {

// Whether the code at `caller` asks for private memory that is not a stack, code or a driver's.
bool can_be_paged(const MapRequest& request, const void* caller);

// After this, none can be.
void stop_paging_new_mappings();

// Whether such a mapping should lie in the zone. `wanted` starts at the hint, or at zero.
bool belongs_in_zone(Range wanted, int flags);

// Call these two for each mapping that is placed in the zone, and each range unmapped there.
void note_placed(Address hint, Address start);
void note_unmapped(Address start);

}  // namespace ebbtide::preload::anonymous
