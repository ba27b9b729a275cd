// The steps that the pool's operations share. They are inline, as they make up malloc's fast path.
#pragma once

#include <algorithm>
#include <bit>
#include <cassert>

#include "pool/pool.hpp"

namespace ebbtide {

// Returns nullopt if the size exceeds the whole space, which also rules out overflow.
inline std::optional<std::size_t> Pool::rounded_size(std::size_t size) const {
  size = std::max(size, granule_);
  if (size > space_.size) return std::nullopt;
  return round_up(size, granule_);
}

inline std::optional<Pool::RoundedRequest> Pool::validate(const Request& request) const {
  const std::optional<std::size_t> size = rounded_size(request.size);
  const std::size_t alignment = std::max(request.alignment, granule_);
  const bool power_of_two = (request.alignment & (request.alignment - 1)) == 0;
  if (!size || !power_of_two || request.stream >= kMaxStreams) return std::nullopt;
  return RoundedRequest{*size, alignment, pool::subpool_of(request.stream, request.region)};
}

// Gets all the metadata that placing this many adjacent blocks can need, so no later step fails.
inline bool Pool::reserve(Subpool subpool, std::size_t blocks) {
  // A free segment may be left on each side of a new slab, and on each side of the blocks in it.
  constexpr std::size_t kRemainders = 4;
  return (subpool < free_by_subpool_.size() || open_subpool(subpool)) &&
         segments_.reserve(blocks + kRemainders) && live_.reserve(blocks);
}

inline Pool::SegmentId Pool::best_fit(const RoundedRequest& wanted) const {
  const pool::SizeIndex& index = free_by_subpool_[wanted.subpool];
  return wanted.alignment == granule_
             ? index.best_fit(segments_, wanted.size)
             : index.best_aligned_fit(segments_, wanted.size, wanted.alignment);
}

// Cuts the request out of a free segment that fits it. The remainders stay in the size index.
inline Pool::SegmentId Pool::cut_out(SegmentId id, const RoundedRequest& wanted) {
  assert(segments_[id].state == pool::State::kFree && segments_[id].range.size >= wanted.size);
  pool::SizeIndex& index = free_by_subpool_[segments_[id].subpool];
  index.erase(segments_, id);
  if (const std::size_t gap = pool::padding(segments_[id].range.start, wanted.alignment);
      gap != 0) {
    const SegmentId aligned = segments_.split(id, gap);
    index.insert(segments_, id);
    id = aligned;
  }
  if (segments_[id].range.size > wanted.size) {
    index.insert(segments_, segments_.split(id, wanted.size));
  }
  return id;
}

// Returns a live segment that is not yet in the address map, or kNone. Call reserve() first.
inline Pool::SegmentId Pool::place(const RoundedRequest& wanted) {
  SegmentId id = best_fit(wanted);
  if (id == pool::kNone) id = find_or_grow(wanted);
  if (id == pool::kNone) return pool::kNone;
  id = cut_out(id, wanted);
  segments_[id].state = pool::State::kLive;
  segments_[id].references = 0;
  add_used(wanted.size);
  return id;
}

// The segment must already be out of the address map.
inline void Pool::free_or_hold(SegmentId id) {
  pool::Segment& segment = segments_[id];
  assert(segment.state == pool::State::kLive);
  stats_.used_bytes -= segment.range.size;
  if (segment.first_use == pool::kNone) return make_free(id);
  segment.state = pool::State::kHeld;
  stats_.held_bytes += segment.range.size;
}

inline void Pool::make_free(SegmentId id) {
  pool::SizeIndex& index = free_by_subpool_[segments_[id].subpool];
  if (segments_.can_merge_next(id)) {
    index.erase(segments_, segments_[id].next);
    segments_.absorb_next(id);
  }
  if (segments_.can_merge_previous(id)) {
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
