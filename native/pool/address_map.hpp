// A hash table from the start of a live block to its segment. It has no lock.
#pragma once

#include <cassert>

#include "pool/segments.hpp"

namespace ebbtide::pool {

// The table uses linear probing and is at most half full. A removal shifts later entries back, so
// there are no tombstones.
class AddressMap {
 public:
  // Makes `count` calls of insert() safe.
  [[nodiscard]] bool reserve(std::size_t count) {
    return count <= slots_.size() / 2 - size_ || grow(count);
  }

  // `start` must not be in the table.
  void insert(Address start, SegmentId id) {
    assert(size_ < slots_.size() / 2 && find(start) == kNone);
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
      const bool probed_past_gap = wrap(at - ideal_slot(slots_[at].start)) >= wrap(at - gap);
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
    SegmentId id;  // kNone marks an empty slot
  };

  std::size_t wrap(std::size_t index) const { return index & (slots_.size() - 1); }

  // Blocks sit at regular strides, and one multiplication alone clusters some strides badly.
  std::size_t ideal_slot(Address start) const {
    constexpr std::uint64_t kGoldenRatio = 0x9e3779b97f4a7c15;
    const std::uint64_t mixed = start * kGoldenRatio;
    return wrap(((mixed ^ (mixed >> 32)) * kGoldenRatio) >> 32);
  }

  // Returns the slot that holds `start`, or the empty slot where it would go.
  std::size_t probe(Address start) const {
    std::size_t at = ideal_slot(start);
    while (slots_[at].id != kNone && slots_[at].start != start) at = wrap(at + 1);
    return at;
  }

  bool grow(std::size_t count);

  MappedArray<Slot> slots_;
  std::size_t size_ = 0;
};

}  // namespace ebbtide::pool
