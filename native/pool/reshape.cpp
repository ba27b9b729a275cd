// Operations that move the bounds of live blocks: resizing, groups and partial frees.
#include <algorithm>

#include "pool/pool_inline.hpp"

namespace ebbtide {

using pool::kNone;

std::optional<Block> Pool::resize(Address start, std::size_t size) {
  const SegmentId id = live_.find(start);
  const std::optional<std::size_t> new_size = rounded_size(size);
  if (id == kNone || !new_size) return std::nullopt;
  const std::size_t old_size = segments_[id].range.size;
  if (*new_size > old_size && !extend(id, *new_size - old_size)) return std::nullopt;
  if (*new_size < old_size) {
    if (!reserve_splits(id, 1)) return std::nullopt;
    free_or_hold(split_live(id, *new_size));
  }
  return block_of(id);
}

bool Pool::extend(SegmentId id, std::size_t extra) {
  const SegmentId above = segments_[id].next;
  if (!segments_.can_merge_next(id) || segments_[above].range.size < extra ||
      !segments_.reserve(1)) {
    return false;
  }
  cut_out(above, {extra, granule_, segments_[id].subpool});
  segments_.absorb_next(id);
  add_used(extra);
  return true;
}

bool Pool::allocate_group(std::span<const Request> members, std::span<Block> blocks) {
  if (members.empty() || blocks.size() != members.size()) return false;
  RoundedRequest whole{0, granule_, pool::subpool_of(members[0].stream, members[0].region)};
  for (const Request& member : members) {
    const std::optional<RoundedRequest> wanted = validate(member);
    if (!wanted || wanted->subpool != whole.subpool) return false;
    const std::size_t gap = pool::padding(whole.size, wanted->alignment);
    const std::size_t room = space_.size - whole.size;
    if (gap > room || wanted->size > room - gap) return false;
    whole.size += gap + wanted->size;
    whole.alignment = std::max(whole.alignment, wanted->alignment);
  }
  if (!reserve(whole.subpool, members.size())) return false;
  SegmentId rest = place(whole);
  if (rest == kNone) return false;

  for (std::size_t index = 0; index < members.size(); ++index) {
    const SegmentId id = rest;
    const Address start = segments_[id].range.start;
    if (index + 1 < members.size()) {
      const Address end = start + std::max<std::size_t>(members[index].size, 1);
      rest = segments_.split(
          id, round_up(end, std::max(members[index + 1].alignment, granule_)) - start);
    }
    segments_[id].tag = members[index].tag;
    live_.insert(start, id);
    blocks[index] = block_of(id);
  }
  return true;
}

PoolOutcome Pool::free_except(Address start, std::span<const Range> keep) {
  SegmentId rest = live_.find(start);
  if (rest == kNone) return PoolOutcome::kUnknownBlock;
  if (!can_keep(segments_[rest].range, keep)) return PoolOutcome::kInvalidArgument;
  if (!reserve_splits(rest, 2 * keep.size()) || !live_.reserve(keep.size())) {
    return PoolOutcome::kNoMetadata;
  }

  live_.remove(start);
  segments_[rest].references = 0;
  for (const Range& range : keep) {
    SegmentId kept = rest;
    if (const std::size_t gap = range.start - segments_[rest].range.start; gap != 0) {
      kept = split_live(rest, gap);
      free_or_hold(rest);
    }
    const std::size_t size = round_up(range.size, granule_);
    rest = size < segments_[kept].range.size ? split_live(kept, size) : kNone;
    live_.insert(range.start, kept);
  }
  if (rest != kNone) free_or_hold(rest);
  return PoolOutcome::kDone;
}

bool Pool::can_keep(Range block, std::span<const Range> keep) const {
  Range rest = block;
  for (const Range& range : keep) {
    if (range.empty() || range.start % granule_ != 0 || !rest.contains(range.start) ||
        range.size > rest.end() - range.start) {
      return false;
    }
    rest = Range::between(range.end(), block.end());
  }
  return true;
}

bool Pool::reserve_splits(SegmentId id, std::size_t splits) {
  return segments_.reserve(splits) && uses_.reserve_copies(segments_, id, splits);
}

// A stream that may touch the block may touch either part of it.
Pool::SegmentId Pool::split_live(SegmentId id, std::size_t size) {
  const SegmentId rest = segments_.split(id, size);
  uses_.copy(segments_, id, rest);
  return rest;
}

}  // namespace ebbtide
