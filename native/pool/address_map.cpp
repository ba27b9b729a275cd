#include "pool/address_map.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

namespace ebbtide::pool {

bool AddressMap::grow(std::size_t count) {
  // The table starts sparse, so that a small pool's probes rarely collide.
  constexpr std::size_t kFirstSlots = 4096;
  if (count > std::numeric_limits<SegmentId>::max()) return false;
  AddressMap larger;
  if (!larger.slots_.grow(std::max(kFirstSlots, std::bit_ceil(2 * (size_ + count))))) return false;
  for (std::size_t at = 0; at < slots_.size(); ++at) {
    if (slots_[at].id != kNone) larger.insert(slots_[at].start, slots_[at].id);
  }
  *this = std::move(larger);
  return true;
}

}  // namespace ebbtide::pool
