// Checks the pool's invariant.
#include "pool/pool.hpp"

namespace ebbtide {

using pool::kNone;
using pool::kOutsideSlabs;
using pool::Segment;
using pool::State;

// The address order is checked first, because the other checks follow its links.
const char* Pool::check() const {
  if (const char* broken = check_address_order()) return broken;
  if (const char* broken = check_totals()) return broken;
  if (const char* broken = check_slabs()) return broken;
  if (const char* broken = check_size_indexes()) return broken;
  return uses_.check(segments_);
}

const char* Pool::check_address_order() const {
  Address covered = space_.start;
  std::size_t count = 0;
  SegmentId previous = kNone;
  for (SegmentId id = segments_.first(); id != kNone; previous = id, id = segments_[id].next) {
    const Segment& segment = segments_[id];
    if (segment.previous != previous || !segments_.in_range(segment.next)) {
      return "the address order has a bad link";
    }
    if (segment.range.start != covered) return "segments overlap or leave a gap";
    if (segment.range.empty() || segment.range.size % granule_ != 0) {
      return "a segment is not a whole number of granules";
    }
    if (segment.state == State::kFree && segments_.can_merge_previous(id)) {
      return "free neighbours are not merged";
    }
    if (segment.state != State::kLive &&
        (segment.state == State::kHeld) != (segment.first_use != kNone)) {
      return "a freed segment is held without a pending use, or free with one";
    }
    covered = segment.range.end();
    ++count;
  }
  if (count != segments_.taken()) return "a segment was lost";
  return count == 0 || covered == space_.end() ? nullptr : "segments do not cover the space";
}

const char* Pool::check_totals() const {
  PoolStats found;
  for (SegmentId id = segments_.first(); id != kNone; id = segments_[id].next) {
    const Segment& segment = segments_[id];
    if (segment.subpool != kOutsideSlabs) found.total_bytes += segment.range.size;
    if (segment.state == State::kHeld) found.held_bytes += segment.range.size;
    if (segment.state != State::kLive) continue;
    if (live_.find(segment.range.start) != id) return "a live block is not in the address map";
    found.used_bytes += segment.range.size;
    ++found.live_blocks;
  }
  if (found.live_blocks != live_.size()) return "the address map lists a dead block";
  if (found.total_bytes != stats_.total_bytes || found.used_bytes != stats_.used_bytes ||
      found.held_bytes != stats_.held_bytes) {
    return "the totals disagree with the segments";
  }
  if (stats_.peak_total_bytes < found.total_bytes || stats_.peak_used_bytes < found.used_bytes ||
      stats_.peak_busy_bytes < found.used_bytes + found.held_bytes) {
    return "a peak is below its present value";
  }
  return nullptr;
}

const char* Pool::check_slabs() const {
  std::size_t started = 0;
  for (SegmentId id = segments_.first(); id != kNone; id = segments_[id].next) {
    const Segment& segment = segments_[id];
    if (segment.subpool == kOutsideSlabs) {
      if (segment.state != State::kFree || segment.starts_slab) {
        return "space outside the slabs is in use";
      }
    } else if (segment.starts_slab) {
      ++started;
    } else if (!segments_.in_same_slab(segment.previous, id)) {
      return "a segment is not in its slab's subpool";
    }
  }
  std::size_t listed = 0;
  for (SegmentId id = newest_slab_; id != kNone; id = segments_[id].next_slab) {
    if (!segments_.in_range(id) || !segments_[id].starts_slab || ++listed > started) {
      return "the list of slabs has a bad link";
    }
  }
  return listed == started && started == stats_.slabs ? nullptr : "a slab was lost";
}

const char* Pool::check_size_indexes() const {
  std::size_t indexed = 0;
  for (Subpool subpool = 0; subpool < free_by_subpool_.size(); ++subpool) {
    if (const char* broken = free_by_subpool_[subpool].check(segments_, subpool, indexed)) {
      return broken;
    }
  }
  std::size_t free_segments = 0;
  for (SegmentId id = segments_.first(); id != kNone; id = segments_[id].next) {
    if (segments_[id].state == State::kFree) ++free_segments;
  }
  return indexed == free_segments ? nullptr : "the size indexes disagree with the free segments";
}

}  // namespace ebbtide
