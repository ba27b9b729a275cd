// The free segments of one subpool, ordered by size and then by address. It has no lock.
#pragma once

#include <bit>

#include "pool/segments.hpp"

namespace ebbtide::pool {

// Sizes fall into bins under 2% wide, and a two-level bitmap finds the next occupied bin. Each bin
// is an AVL tree, so a bin with many segments takes logarithmic time. Most bins hold one segment,
// and that case is inline. An index whose bytes are all zero is empty.
class SizeIndex {
 public:
  void insert(Segments& segments, SegmentId id) {
    Segment& segment = segments[id];
    const unsigned bin = bin_of(segment.range.size);
    segment.bin = static_cast<std::uint16_t>(bin);
    segment.height = 1;
    segment.parent = segment.children[0] = segment.children[1] = kNone;
    if (roots_[bin] != kNone) return insert_below_root(segments, id);
    roots_[bin] = id;
    occupied_bins_[bin / 64] |= bit(bin % 64);
    occupied_words_ |= bit(bin / 64);
  }

  void erase(Segments& segments, SegmentId id) {
    const Segment& segment = segments[id];
    if (segment.parent != kNone || segment.height != 1) return erase_from_tree(segments, id);
    const unsigned bin = segment.bin;
    roots_[bin] = kNone;
    occupied_bins_[bin / 64] &= ~bit(bin % 64);
    occupied_words_ &= ~(occupied_bins_[bin / 64] == 0 ? bit(bin / 64) : 0);
  }

  // Returns the smallest segment that holds `size` bytes, the lowest among equals, or kNone.
  SegmentId best_fit(const Segments& segments, std::size_t size) const {
    return first_from(segments, {0, size});
  }

  // Does the same for a block with an aligned start. To stay logarithmic, it examines only a few of
  // the segments whose fit depends on where they start. Then it takes one that fits at any start.
  SegmentId best_aligned_fit(const Segments& segments, std::size_t size,
                             std::size_t alignment) const;

  // Returns null if the invariant holds, and otherwise says what is broken. It adds the number of
  // segments to `count`.
  const char* check(const Segments& segments, Subpool subpool, std::size_t& count) const;

 private:
  static constexpr unsigned kBinBits = 6;  // 64 bins to each doubling
  static constexpr unsigned kWords = 53;   // enough for any 64-bit size
  static constexpr unsigned kBins = 64 * kWords;

  static constexpr std::uint64_t bit(unsigned index) { return std::uint64_t{1} << index; }

  static constexpr unsigned bin_of(std::size_t size) {
    const std::size_t units = size / kMinAlignment;
    const auto shift = static_cast<unsigned>(std::bit_width((units >> kBinBits) | 1)) - 1;
    return (shift << kBinBits) + static_cast<unsigned>(units >> shift);
  }

  static constexpr bool precedes(Range a, Range b) {
    return a.size != b.size ? a.size < b.size : a.start < b.start;
  }

  static SegmentId leftmost(const Segments& segments, SegmentId id) {
    while (segments[id].children[0] != kNone) id = segments[id].children[0];
    return id;
  }

  // Returns the first segment that does not precede `key`.
  SegmentId first_from(const Segments& segments, Range key) const {
    const unsigned bin = bin_of(key.size);
    SegmentId found = kNone;
    for (SegmentId id = roots_[bin]; id != kNone;) {
      const bool too_early = precedes(segments[id].range, key);
      found = too_early ? found : id;
      id = segments[id].children[too_early ? 1 : 0];
    }
    return found != kNone ? found : first_above_bin(segments, bin);
  }

  SegmentId first_above_bin(const Segments& segments, unsigned bin) const {
    unsigned word = bin / 64;
    std::uint64_t bins = occupied_bins_[word] & (~std::uint64_t{1} << (bin % 64));
    if (bins == 0) {
      const std::uint64_t words = occupied_words_ & (~std::uint64_t{1} << word);
      if (words == 0) return kNone;
      word = static_cast<unsigned>(std::countr_zero(words));
      bins = occupied_bins_[word];
    }
    return leftmost(segments, roots_[64 * word + static_cast<unsigned>(std::countr_zero(bins))]);
  }

  void insert_below_root(Segments& segments, SegmentId id);
  void erase_from_tree(Segments& segments, SegmentId id);
  void replace(Segments& segments, SegmentId old_id, SegmentId new_id);
  SegmentId rotate_child_up(Segments& segments, SegmentId id, unsigned side);
  void rebalance_upwards(Segments& segments, SegmentId id);

  struct Walk;
  static const char* check_tree(const Segments& segments, SegmentId id, SegmentId parent,
                                Walk& walk);

  std::uint64_t occupied_words_;
  std::uint64_t occupied_bins_[kWords];
  SegmentId roots_[kBins];
};

// Returns the bytes from `address` up to the next multiple of `alignment`. It cannot overflow.
constexpr std::size_t padding(Address address, std::size_t alignment) {
  return (0 - address) & (alignment - 1);
}

}  // namespace ebbtide::pool
