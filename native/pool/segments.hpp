// A segment is a live block, a held block or a free range. Together the segments cover the pool's
// space without gaps, and they are linked in address order. There is no lock here.
#pragma once

#include <cassert>

#include "pool/record_table.hpp"
#include "pool/types.hpp"

namespace ebbtide::pool {

using SegmentId = RecordId;

// A subpool is the slabs of one stream and region. The space outside all slabs is a subpool too.
using Subpool = std::uint32_t;
inline constexpr Subpool kOutsideSlabs = 0;

constexpr Subpool subpool_of(StreamId stream, Region region) {
  return 1 + 2 * stream + (region == Region::kPersistent ? 1 : 0);
}
constexpr StreamId stream_of(Subpool subpool) { return (subpool - 1) / 2; }
constexpr Region region_of(Subpool subpool) {
  return (subpool - 1) % 2 == 1 ? Region::kPersistent : Region::kCommon;
}

// Record kNone is all zeros and so reads as kLive. That stops merges at both ends of the space.
enum class State : std::uint8_t { kLive, kHeld, kFree };

struct alignas(64) Segment {
  Range range;
  SegmentId previous = kNone;
  SegmentId next = kNone;
  Subpool subpool = kOutsideSlabs;
  SegmentId next_slab = kNone;  // valid only if starts_slab
  State state = State::kLive;
  bool starts_slab = false;

  // While the segment is free, these are its node in the size index.
  std::uint8_t height = 0;
  std::uint16_t bin = 0;
  SegmentId parent = kNone;
  SegmentId children[2] = {kNone, kNone};

  // These are valid while the segment is live or held.
  std::uint32_t tag = 0;
  std::uint32_t references = 0;
  RecordId first_use = kNone;
};
static_assert(sizeof(Segment) == 64, "one cache line");

// In a split or a merge, the id stays with the lower part. So the first segment of the space, and
// that of each slab, keeps its id.
class Segments : public RecordTable<Segment> {
 public:
  SegmentId first() const { return first_; }

  // Makes the whole space one free segment. It takes one reserved record.
  void start(Range space) {
    first_ = take();
    (*this)[first_] = {.range = space, .state = State::kFree};
  }

  // Shortens the segment to `size` bytes and returns the rest, which has the same subpool, state
  // and tag. It takes one reserved record.
  SegmentId split(SegmentId id, std::size_t size) {
    assert(size != 0 && size < (*this)[id].range.size);
    const SegmentId rest = take();
    Segment& lower = (*this)[id];
    (*this)[rest] = {.range = {lower.range.start + size, lower.range.size - size},
                     .previous = id,
                     .next = lower.next,
                     .subpool = lower.subpool,
                     .state = lower.state,
                     .tag = lower.tag};
    if (lower.next != kNone) (*this)[lower.next].previous = rest;
    lower.next = rest;
    lower.range.size = size;
    return rest;
  }

  void absorb_next(SegmentId id) {
    Segment& lower = (*this)[id];
    const SegmentId absorbed = lower.next;
    assert(absorbed != kNone && in_same_slab(id, absorbed));
    lower.range.size += (*this)[absorbed].range.size;
    lower.next = (*this)[absorbed].next;
    if (lower.next != kNone) (*this)[lower.next].previous = id;
    give_back(absorbed);
  }

  // Says whether two neighbours are in the same slab. It is also true if neither is in any slab.
  bool in_same_slab(SegmentId lower, SegmentId upper) const {
    return (*this)[lower].subpool == (*this)[upper].subpool && !(*this)[upper].starts_slab;
  }
  bool can_merge_next(SegmentId id) const {
    const SegmentId above = (*this)[id].next;
    return (*this)[above].state == State::kFree && in_same_slab(id, above);
  }
  bool can_merge_previous(SegmentId id) const {
    const SegmentId below = (*this)[id].previous;
    return (*this)[below].state == State::kFree && in_same_slab(below, id);
  }

 private:
  SegmentId first_ = kNone;
};

}  // namespace ebbtide::pool
