// What must happen before the program, or the kernel, uses an anonymous mapping in the zone.
//
// All of this is signal-safe, and takes no lock in the common case. The first touch of a page takes
// the regions lock, the pool lock and the residency lock. No holder of those makes such a touch.
#pragma once

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"

namespace ebbtide::preload::anonymous {

inline bool has_zone() { return has_joined() && !engine().masked_backend.table().zone().empty(); }
inline bool is_in_zone(const volatile void* pointer) {
  return is_managed(pointer) &&
         engine().masked_backend.table().zone().contains(address_of(pointer));
}

enum class Fault : std::uint8_t {
  kPaged,  // the engine is to serve it
  kUnmapped,
  kProtected,
  kInKernelsMapping,
};
// For the fault handler. It makes the page live if the touch is allowed.
Fault examine_fault(Address address, std::optional<Access> access);
// For a fault that nobody has served: whether this thread's last such fault was the same, with no
// mapping changed since. If not, the touch may have met a change, and is worth another try.
bool fault_repeats(Address address);

// For the fault handler. If the interrupted thread's stack is paged, the kernel gets it.
void keep_stack(Address pointer);

// For a range that starts in the zone: makes its pages live, and returns what is to be pinned. That
// starts where the range does, and may be empty.
Range prepare_to_pin(Range range);

// The kernel gets the base pages under a range that starts in the zone, until they are unmapped.
// This is in place of wiring them, and so they cost only what is touched.
void keep_in_memory(Range range);

}  // namespace ebbtide::preload::anonymous
