// The slow path: what the pool does when no free range fits.
#include <algorithm>
#include <bit>

#include "pool/pool_inline.hpp"

namespace ebbtide {

using pool::kNone;
using pool::kOutsideSlabs;
using pool::Segment;

std::size_t Pool::growth_unit(Region region) const {
  return region == Region::kPersistent ? persistent_unit_ : common_unit_;
}

void Pool::set_growth_unit(Region region, std::size_t bytes) {
  (region == Region::kPersistent ? persistent_unit_ : common_unit_) =
      round_up(std::min(bytes, space_.size), granule_);
}

// Both regions of a stream are opened together, since either may borrow from the other.
bool Pool::open_subpool(Subpool subpool) {
  const StreamId last_stream = std::bit_ceil(pool::stream_of(subpool) + 1) - 1;
  if (!segments_.reserve(1) ||
      !free_by_subpool_.grow(pool::subpool_of(last_stream, Region::kPersistent) + 1)) {
    return false;
  }
  if (segments_.first() == kNone) {
    segments_.start(space_);
    free_by_subpool_[kOutsideSlabs].insert(segments_, segments_.first());
  }
  return true;
}

// Returns a free segment that fits, or kNone.
[[gnu::noinline]] Pool::SegmentId Pool::find_or_grow(const RoundedRequest& wanted) {
  poll();
  SegmentId id = best_fit(wanted);
  if (id == kNone) id = add_slab(wanted);
  if (id == kNone && release_idle_slabs() != 0) id = add_slab(wanted);
  if (id != kNone) return id;

  const Region other =
      pool::region_of(wanted.subpool) == Region::kCommon ? Region::kPersistent : Region::kCommon;
  return best_fit(
      {wanted.size, wanted.alignment, pool::subpool_of(pool::stream_of(wanted.subpool), other)});
}

Pool::SegmentId Pool::add_slab(const RoundedRequest& wanted) {
  RoundedRequest slab{wanted.size, wanted.alignment, kOutsideSlabs};
  SegmentId id = best_fit(slab);
  if (id == kNone) return kNone;

  if (const std::size_t unit = growth_unit(pool::region_of(wanted.subpool)); unit == 0) {
    slab = {segments_[id].range.size, granule_, kOutsideSlabs};
  } else if (const std::size_t slack = (unit - wanted.size % unit) % unit;
             slack <= space_.size - wanted.size) {
    // The slab is a whole number of units if there is room for that, and otherwise the exact size.
    const RoundedRequest whole_units{wanted.size + slack, wanted.alignment, kOutsideSlabs};
    if (const SegmentId larger = best_fit(whole_units); larger != kNone) {
      id = larger;
      slab = whole_units;
    }
  }

  id = cut_out(id, slab);
  Segment& first = segments_[id];
  first.subpool = wanted.subpool;
  first.starts_slab = true;
  first.next_slab = newest_slab_;
  newest_slab_ = id;
  free_by_subpool_[wanted.subpool].insert(segments_, id);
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
    const bool idle = first.state == pool::State::kFree && !segments_.in_same_slab(id, first.next);
    if (!idle || (owner_ != nullptr && !owner_->drained(pool::stream_of(first.subpool)))) {
      link = &first.next_slab;
      continue;
    }
    *link = first.next_slab;
    --stats_.slabs;
    stats_.total_bytes -= first.range.size;
    free_by_subpool_[first.subpool].erase(segments_, id);
    first.subpool = kOutsideSlabs;
    first.starts_slab = false;
    make_free(id);
  }
  return total_before - stats_.total_bytes;
}

Extent Pool::slab_at(SegmentId first) const {
  SegmentId last = first;
  while (segments_.in_same_slab(last, segments_[last].next)) last = segments_[last].next;
  const Subpool subpool = segments_[first].subpool;
  return {Range::between(segments_[first].range.start, segments_[last].range.end()),
          pool::region_of(subpool), pool::stream_of(subpool)};
}

}  // namespace ebbtide
