// The steps that the pool's operations share. Inline, since they make up malloc's fast path.
#pragma once

#include <algorithm>
#include <bit>

#include "pool/pool.hpp"

namespace ebbtide {

// Nullopt if the space could never hold it, which also rules out overflow.
inline std::optional<std::size_t> Pool::rounded(std::size_t size) const {
  size = std::max(size, granule_);
  if (size > space_.size) return std::nullopt;
  return round_up(size, granule_);
}

inline std::optional<Pool::Need> Pool::need_of(const Request& request) const {
  const std::optional<std::size_t> size = rounded(request.size);
  const std::size_t alignment = std::max(request.alignment, granule_);
  const bool power_of_two = (request.alignment & (request.alignment - 1)) == 0;
  if (!size || !power_of_two || request.stream >= kMaxStreams) return std::nullopt;
  return Need{*size, alignment, pool::lane_of(request.stream, request.region)};
}

// Gets all the metadata that placing so many adjacent blocks can take, so no later step fails.
inline bool Pool::reserve(Lane lane, std::size_t blocks) {
  constexpr std::size_t kOffcuts = 4;  // either side of a new slab, and of the blocks within it
  return (lane < free_by_lane_.size() || open_lane(lane)) && segments_.reserve(blocks + kOffcuts) &&
         live_.reserve(blocks);
}

inline Pool::SegmentId Pool::best_fit(const Need& need) const {
  const pool::SizeIndex& index = free_by_lane_[need.lane];
  return need.alignment == granule_ ? index.best_fit(segments_, need.size)
                                    : index.best_aligned_fit(segments_, need.size, need.alignment);
}

// Cuts what is needed out of a free segment that fits it. The offcuts stay in the size index.
inline Pool::SegmentId Pool::carve(SegmentId id, const Need& need) {
  pool::SizeIndex& index = free_by_lane_[segments_[id].lane];
  index.erase(segments_, id);
  if (const std::size_t gap = pool::padding(segments_[id].range.start, need.alignment); gap != 0) {
    const SegmentId aligned = segments_.split(id, gap);
    index.insert(segments_, id);
    id = aligned;
  }
  if (segments_[id].range.size > need.size) index.insert(segments_, segments_.split(id, need.size));
  return id;
}

// A live segment, not yet in the address map; or kNone. Follows reserve().
inline Pool::SegmentId Pool::claim(const Need& need) {
  SegmentId id = best_fit(need);
  if (id == pool::kNone) id = find_room(need);
  if (id == pool::kNone) return pool::kNone;
  id = carve(id, need);
  segments_[id].state = pool::State::kLive;
  segments_[id].references = 0;
  add_used(need.size);
  return id;
}

// Ends the life of a segment that is no longer in the address map.
inline void Pool::retire(SegmentId id) {
  pool::Segment& segment = segments_[id];
  stats_.used_bytes -= segment.range.size;
  if (segment.first_use == pool::kNone) return make_free(id);
  segment.state = pool::State::kHeld;
  stats_.held_bytes += segment.range.size;
}

inline void Pool::make_free(SegmentId id) {
  pool::SizeIndex& index = free_by_lane_[segments_[id].lane];
  if (segments_.free_above(id)) {
    index.erase(segments_, segments_[id].next);
    segments_.absorb_next(id);
  }
  if (segments_.free_below(id)) {
    id = segments_[id].previous;
    index.erase(segments_, id);
    segments_.absorb_next(id);
  }
  segments_[id].state = pool::State::kFree;
  index.insert(segments_, id);
}

inline void Pool::add_used(std::size_t bytes) {
  stats_.used_bytes += bytes;
  stats_.peak_used_bytes = std::max(stats_.peak_used_bytes, stats_.used_bytes);
  stats_.peak_busy_bytes = std::max(stats_.peak_busy_bytes, stats_.used_bytes + stats_.held_bytes);
}

}  // namespace ebbtide
