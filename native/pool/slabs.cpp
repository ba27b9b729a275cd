// The slow path: what the pool does when no free range fits.
#include <algorithm>
#include <bit>

#include "pool/pool_inline.hpp"

namespace ebbtide {

using pool::kNone;
using pool::kVacantLane;
using pool::Segment;

std::size_t Pool::growth_unit(Region region) const {
  return region == Region::kPersistent ? persistent_unit_ : common_unit_;
}

void Pool::set_growth_unit(Region region, std::size_t bytes) {
  (region == Region::kPersistent ? persistent_unit_ : common_unit_) =
      round_up(std::min(bytes, space_.size), granule_);
}

// Both regions of a stream open together, since either may borrow from the other.
bool Pool::open_lane(Lane lane) {
  const StreamId last_stream = std::bit_ceil(pool::stream_of(lane) + 1) - 1;
  if (!segments_.reserve(1) ||
      !free_by_lane_.grow(pool::lane_of(last_stream, Region::kPersistent) + 1)) {
    return false;
  }
  if (segments_.first() == kNone) {
    segments_.start(space_);
    free_by_lane_[kVacantLane].insert(segments_, segments_.first());
  }
  return true;
}

// A free segment that fits, or kNone.
[[gnu::noinline]] Pool::SegmentId Pool::find_room(const Need& need) {
  poll();
  SegmentId id = best_fit(need);
  if (id == kNone) id = add_slab(need);
  if (id == kNone && release_idle_slabs() != 0) id = add_slab(need);
  if (id != kNone) return id;

  const Region other =
      pool::region_of(need.lane) == Region::kCommon ? Region::kPersistent : Region::kCommon;
  return best_fit({need.size, need.alignment, pool::lane_of(pool::stream_of(need.lane), other)});
}

Pool::SegmentId Pool::add_slab(const Need& need) {
  Need slab{need.size, need.alignment, kVacantLane};
  SegmentId id = best_fit(slab);
  if (id == kNone) return kNone;

  if (const std::size_t unit = growth_unit(pool::region_of(need.lane)); unit == 0) {
    slab = {segments_[id].range.size, granule_, kVacantLane};
  } else if (const std::size_t slack = (unit - need.size % unit) % unit;
             slack <= space_.size - need.size) {
    // Whole units if there is room for them; otherwise the exact size stands.
    const Need whole_units{need.size + slack, need.alignment, kVacantLane};
    if (const SegmentId roomy = best_fit(whole_units); roomy != kNone) {
      id = roomy;
      slab = whole_units;
    }
  }

  id = carve(id, slab);
  Segment& first = segments_[id];
  first.lane = need.lane;
  first.opens_slab = true;
  first.next_slab = newest_slab_;
  newest_slab_ = id;
  free_by_lane_[need.lane].insert(segments_, id);
  ++stats_.slabs;
  stats_.total_bytes += slab.size;
  stats_.peak_total_bytes = std::max(stats_.peak_total_bytes, stats_.total_bytes);
  return id;
}

std::size_t Pool::release_idle_slabs() {
  const std::size_t total_before = stats_.total_bytes;
  for (SegmentId* link = &newest_slab_; *link != kNone;) {
    const SegmentId id = *link;
    Segment& first = segments_[id];
    const bool idle = first.state == pool::State::kFree && !segments_.joined(id, first.next);
    if (!idle || (owner_ != nullptr && !owner_->drained(pool::stream_of(first.lane)))) {
      link = &first.next_slab;
      continue;
    }
    *link = first.next_slab;
    --stats_.slabs;
    stats_.total_bytes -= first.range.size;
    free_by_lane_[first.lane].erase(segments_, id);
    first.lane = kVacantLane;
    first.opens_slab = false;
    make_free(id);
  }
  return total_before - stats_.total_bytes;
}

Extent Pool::slab_at(SegmentId first) const {
  SegmentId last = first;
  while (segments_.joined(last, segments_[last].next)) last = segments_[last].next;
  const Lane lane = segments_[first].lane;
  return {Range::between(segments_[first].range.start, segments_[last].range.end()),
          pool::region_of(lane), pool::stream_of(lane)};
}

}  // namespace ebbtide
