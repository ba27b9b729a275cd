#include "pool/size_index.hpp"

#include <algorithm>
#include <cstdlib>

namespace ebbtide::pool {
namespace {

constexpr int kAlignedProbes = 8;

// The result is positive if the right subtree is the taller.
int balance_of(const Segments& segments, SegmentId id) {
  const Segment& node = segments[id];
  return segments[node.children[1]].height - segments[node.children[0]].height;
}

std::uint8_t computed_height(const Segments& segments, SegmentId id) {
  const Segment& node = segments[id];
  return static_cast<std::uint8_t>(
      1 + std::max(segments[node.children[0]].height, segments[node.children[1]].height));
}

void attach(Segments& segments, SegmentId parent, unsigned side, SegmentId child) {
  segments[parent].children[side] = child;
  if (child != kNone) segments[child].parent = parent;
}

}  // namespace

SegmentId SizeIndex::best_aligned_fit(const Segments& segments, std::size_t size,
                                      std::size_t alignment) const {
  SegmentId id = best_fit(segments, size);
  for (int probe = 0; probe < kAlignedProbes; ++probe) {
    if (id == kNone) return kNone;
    const Range range = segments[id].range;
    if (padding(range.start, alignment) <= range.size - size) return id;
    id = first_from(segments, {range.start + 1, range.size});
  }
  std::size_t fits_at_any_start = 0;
  if (__builtin_add_overflow(size, alignment - kMinAlignment, &fits_at_any_start)) return kNone;
  return best_fit(segments, fits_at_any_start);
}

void SizeIndex::insert_below_root(Segments& segments, SegmentId id) {
  const Range key = segments[id].range;
  SegmentId parent = kNone;
  unsigned side = 0;
  for (SegmentId at = roots_[segments[id].bin]; at != kNone; at = segments[at].children[side]) {
    parent = at;
    side = precedes(segments[at].range, key) ? 1 : 0;
  }
  attach(segments, parent, side, id);
  rebalance_upwards(segments, parent);
}

void SizeIndex::erase_from_tree(Segments& segments, SegmentId id) {
  const Segment& node = segments[id];
  const SegmentId left = node.children[0];
  const SegmentId right = node.children[1];
  if (left == kNone || right == kNone) {
    replace(segments, id, left == kNone ? right : left);
    return rebalance_upwards(segments, node.parent);
  }

  const SegmentId successor = leftmost(segments, right);
  SegmentId shortened = successor;
  if (successor != right) {
    shortened = segments[successor].parent;
    attach(segments, shortened, 0, segments[successor].children[1]);
    attach(segments, successor, 1, right);
  }
  attach(segments, successor, 0, left);
  segments[successor].height = node.height;
  replace(segments, id, successor);
  rebalance_upwards(segments, shortened);
}

void SizeIndex::replace(Segments& segments, SegmentId old_id, SegmentId new_id) {
  const SegmentId parent = segments[old_id].parent;
  if (parent != kNone) {
    return attach(segments, parent, segments[parent].children[1] == old_id ? 1 : 0, new_id);
  }
  roots_[segments[old_id].bin] = new_id;
  segments[new_id].parent = kNone;
}

SegmentId SizeIndex::rotate_child_up(Segments& segments, SegmentId id, unsigned side) {
  const SegmentId child = segments[id].children[side];
  replace(segments, id, child);
  attach(segments, id, side, segments[child].children[1 - side]);
  attach(segments, child, 1 - side, id);
  segments[id].height = computed_height(segments, id);
  segments[child].height = computed_height(segments, child);
  return child;
}

void SizeIndex::rebalance_upwards(Segments& segments, SegmentId id) {
  for (; id != kNone; id = segments[id].parent) {
    const std::uint8_t old_height = segments[id].height;
    if (const int balance = balance_of(segments, id); std::abs(balance) > 1) {
      const unsigned tall = balance > 0 ? 1 : 0;
      const SegmentId child = segments[id].children[tall];
      if (balance_of(segments, child) * balance < 0) rotate_child_up(segments, child, 1 - tall);
      id = rotate_child_up(segments, id, tall);
    } else {
      segments[id].height = computed_height(segments, id);
    }
    if (segments[id].height == old_height) return;
  }
}

struct SizeIndex::Walk {
  Subpool subpool = kOutsideSlabs;
  unsigned bin = 0;
  Range last;
  std::size_t count = 0;
};

const char* SizeIndex::check(const Segments& segments, Subpool subpool, std::size_t& count) const {
  static_assert(bin_of(SIZE_MAX) == kBins - 1);
  Walk walk;
  walk.subpool = subpool;
  for (unsigned word = 0; word < kWords; ++word) {
    std::uint64_t occupied = 0;
    for (walk.bin = 64 * word; walk.bin < 64 * (word + 1); ++walk.bin) {
      if (roots_[walk.bin] == kNone) continue;
      occupied |= bit(walk.bin % 64);
      if (const char* broken = check_tree(segments, roots_[walk.bin], kNone, walk)) return broken;
    }
    if (occupied != occupied_bins_[word] ||
        (occupied != 0) != ((occupied_words_ & bit(word)) != 0)) {
      return "the size bitmap disagrees with the bins";
    }
  }
  count += walk.count;
  return nullptr;
}

// NOLINTNEXTLINE(misc-no-recursion): heights fall on the way down, which bounds the depth.
const char* SizeIndex::check_tree(const Segments& segments, SegmentId id, SegmentId parent,
                                  Walk& walk) {
  if (id == kNone) return nullptr;
  const Segment& node = segments[id];
  if (node.parent != parent || !segments.in_range(node.children[0]) ||
      !segments.in_range(node.children[1])) {
    return "a size tree has a bad link";
  }
  if (node.state != State::kFree || node.subpool != walk.subpool) {
    return "a size index lists a segment that is not free in its subpool";
  }
  if (node.bin != walk.bin || bin_of(node.range.size) != walk.bin) {
    return "a free segment is in the wrong bin";
  }
  if (node.height != computed_height(segments, id) || std::abs(balance_of(segments, id)) > 1) {
    return "a size tree is out of balance";
  }
  if (const char* broken = check_tree(segments, node.children[0], id, walk)) return broken;
  if (!precedes(walk.last, node.range)) return "a size tree is out of order";
  walk.last = node.range;
  ++walk.count;
  return check_tree(segments, node.children[1], id, walk);
}

}  // namespace ebbtide::pool
