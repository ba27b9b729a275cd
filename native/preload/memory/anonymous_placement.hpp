// Chooses addresses in the zone. Every call needs a ZoneLock.
#pragma once

#include "base/units.hpp"

namespace ebbtide::preload::anonymous {

// Whether the range lies in the zone, and none of it is mapped.
bool is_vacant(Range range);
// Finds vacant addresses, which the caller then maps. Empty if the kernel should place it instead.
Range place(Address hint, std::size_t size);

}  // namespace ebbtide::preload::anonymous
