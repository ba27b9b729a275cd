// From the start of a live block to its segment.
#pragma once

#include "pool/segments.hpp"

namespace ebbtide::pool {

// Linear probing, at most half full. Removal closes its gap, so churn leaves no tombstones.
class AddressMap {
 public:
  // Makes `count` calls of insert() safe.
  [[nodiscard]] bool reserve(std::size_t count) {
    return count <= slots_.size() / 2 - size_ || grow(count);
  }

  // `start` is absent.
  void insert(Address start, SegmentId id) {
    slots_[probe(start)] = {start, id};
    ++size_;
  }

  SegmentId find(Address start) const { return size_ == 0 ? kNone : slots_[probe(start)].id; }

  // Returns what was removed, or kNone.
  SegmentId remove(Address start) {
    if (size_ == 0) return kNone;
    std::size_t gap = probe(start);
    const SegmentId id = slots_[gap].id;
    if (id == kNone) return kNone;
    for (std::size_t at = wrap(gap + 1); slots_[at].id != kNone; at = wrap(at + 1)) {
      const bool probed_past_gap = wrap(at - home(slots_[at].start)) >= wrap(at - gap);
      if (probed_past_gap) {
        slots_[gap] = slots_[at];
        gap = at;
      }
    }
    slots_[gap].id = kNone;
    --size_;
    return id;
  }

  std::size_t size() const { return size_; }
  std::size_t bytes() const { return slots_.size() * sizeof(Slot); }

 private:
  struct Slot {
    Address start;
    SegmentId id;  // kNone: empty
  };

  std::size_t wrap(std::size_t index) const { return index & (slots_.size() - 1); }

  // Blocks sit at regular strides, and one multiplication alone clusters some strides badly.
  std::size_t home(Address start) const {
    constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const std::uint64_t mixed = start * kGoldenRatio;
    return wrap(((mixed ^ (mixed >> 32)) * kGoldenRatio) >> 32);
  }

  // The slot that has `start`, or the empty one where it belongs.
  std::size_t probe(Address start) const {
    std::size_t at = home(start);
    while (slots_[at].id != kNone && slots_[at].start != start) at = wrap(at + 1);
    return at;
  }

  bool grow(std::size_t count);

  MappedArray<Slot> slots_;
  std::size_t size_ = 0;
};

}  // namespace ebbtide::pool
