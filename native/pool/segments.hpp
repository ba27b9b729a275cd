// The segments that tile the pool's space, linked in address order.
#pragma once

#include "pool/record_table.hpp"
#include "pool/types.hpp"

namespace ebbtide::pool {

using SegmentId = RecordId;

// A lane is the slabs of one stream and region. Space outside any slab has a lane of its own.
using Lane = std::uint32_t;
inline constexpr Lane kVacantLane = 0;

constexpr Lane lane_of(StreamId stream, Region region) {
  return 1 + 2 * stream + (region == Region::kPersistent ? 1 : 0);
}
constexpr StreamId stream_of(Lane lane) { return (lane - 1) / 2; }
constexpr Region region_of(Lane lane) {
  return (lane - 1) % 2 == 1 ? Region::kPersistent : Region::kCommon;
}

// The blank record reads as kLive, so nothing merges past either end of the space.
enum class State : std::uint8_t { kLive, kHeld, kFree };

struct alignas(64) Segment {
  Range range;
  SegmentId previous = kNone;
  SegmentId next = kNone;
  Lane lane = kVacantLane;
  SegmentId next_slab = kNone;  // while opens_slab
  State state = State::kLive;
  bool opens_slab = false;

  // While free: its place in the size index.
  std::uint8_t height = 0;
  std::uint16_t bin = 0;
  SegmentId parent = kNone;
  SegmentId children[2] = {kNone, kNone};

  // While live or held.
  std::uint32_t tag = 0;
  std::uint32_t references = 0;
  RecordId first_use = kNone;
};
static_assert(sizeof(Segment) == 64, "one cache line");

// Through splits and merges an id stays with the lower part. So the first segment of the space,
// and that of each slab, keeps its id.
class Segments : public RecordTable<Segment> {
 public:
  SegmentId first() const { return first_; }

  // Takes one reserved record.
  void start(Range space) {
    first_ = take();
    (*this)[first_] = {.range = space, .state = State::kFree};
  }

  // Keeps `size` bytes and returns the rest, alike in lane, state and tag. Takes a reserved record.
  SegmentId split(SegmentId id, std::size_t size) {
    const SegmentId rest = take();
    Segment& lower = (*this)[id];
    (*this)[rest] = {.range = {lower.range.start + size, lower.range.size - size},
                     .previous = id,
                     .next = lower.next,
                     .lane = lower.lane,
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
    lower.range.size += (*this)[absorbed].range.size;
    lower.next = (*this)[absorbed].next;
    if (lower.next != kNone) (*this)[lower.next].previous = id;
    give_back(absorbed);
  }

  // For neighbours: whether they share a slab, or are both outside any.
  bool joined(SegmentId lower, SegmentId upper) const {
    return (*this)[lower].lane == (*this)[upper].lane && !(*this)[upper].opens_slab;
  }
  bool free_above(SegmentId id) const {
    const SegmentId above = (*this)[id].next;
    return (*this)[above].state == State::kFree && joined(id, above);
  }
  bool free_below(SegmentId id) const {
    const SegmentId below = (*this)[id].previous;
    return (*this)[below].state == State::kFree && joined(below, id);
  }

 private:
  SegmentId first_ = kNone;
};

}  // namespace ebbtide::pool
