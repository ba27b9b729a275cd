// Single blocks, their reference counts, and the totals.
#include "pool/pool.hpp"

#include <algorithm>
#include <bit>
#include <limits>

#include "pool/pool_inline.hpp"

namespace ebbtide {
namespace {

using pool::kNone;

// Returns the whole granules of `space`. It leaves out the highest address, so that no end wraps.
Range usable_part(Range space, std::size_t granule) {
  const std::size_t size = std::min(space.size, std::numeric_limits<Address>::max() - space.start);
  const std::size_t gap = pool::padding(space.start, granule);
  if (gap >= size) return {};
  return {space.start + gap, round_down(size - gap, granule)};
}

}  // namespace

Pool::Pool(const PoolConfig& config)
    : granule_(std::bit_ceil(std::clamp(config.granule, kMinAlignment, kTiB))),
      space_(usable_part(config.space, granule_)),
      owner_(config.owner) {
  const std::size_t persistent_unit = config.persistent_growth_unit;
  set_growth_unit(Region::kCommon, config.growth_unit);
  set_growth_unit(Region::kPersistent, persistent_unit != 0 ? persistent_unit : config.growth_unit);
}

[[gnu::flatten]] std::optional<Block> Pool::allocate(const Request& request) {
  const std::optional<RoundedRequest> wanted = validate(request);
  if (!wanted || !reserve(wanted->subpool, 1)) return std::nullopt;
  const SegmentId id = place(*wanted);
  if (id == kNone) return std::nullopt;
  segments_[id].tag = request.tag;
  live_.insert(segments_[id].range.start, id);
  return block_of(id);
}

[[gnu::flatten]] std::optional<Block> Pool::free(Address start) {
  // The result is built in place, because copying it stalls on store forwarding.
  std::optional<Block> freed;
  if (const SegmentId id = live_.remove(start); id != kNone) {
    freed = block_of(id);
    free_or_hold(id);
  }
  return freed;
}

std::optional<Block> Pool::find(Address start) const {
  const SegmentId id = live_.find(start);
  if (id == kNone) return std::nullopt;
  return block_of(id);
}

std::optional<std::uint32_t> Pool::references(Address start) const {
  const SegmentId id = live_.find(start);
  if (id == kNone) return std::nullopt;
  return segments_[id].references;
}

std::optional<std::uint32_t> Pool::set_references(Address start, std::uint32_t count) {
  const SegmentId id = live_.find(start);
  if (id == kNone) return std::nullopt;
  segments_[id].references = count;
  return count;
}

std::optional<std::uint32_t> Pool::add_references(Address start, std::uint32_t count) {
  const std::optional<std::uint32_t> before = references(start);
  if (!before || count > std::numeric_limits<std::uint32_t>::max() - *before) return std::nullopt;
  return set_references(start, *before + count);
}

std::optional<std::uint32_t> Pool::subtract_references(Address start, std::uint32_t count) {
  const std::optional<std::uint32_t> before = references(start);
  if (!before || count > *before) return std::nullopt;
  return set_references(start, *before - count);
}

PoolStats Pool::stats() const {
  PoolStats stats = stats_;
  stats.idle_bytes = stats.total_bytes - stats.used_bytes - stats.held_bytes;
  stats.live_blocks = live_.size();
  stats.metadata_bytes = segments_.bytes() + free_by_subpool_.size() * sizeof(pool::SizeIndex) +
                         live_.bytes() + uses_.bytes();
  return stats;
}

void Pool::reset_peaks() {
  stats_.peak_total_bytes = stats_.total_bytes;
  stats_.peak_used_bytes = stats_.used_bytes;
  stats_.peak_busy_bytes = stats_.used_bytes + stats_.held_bytes;
}

}  // namespace ebbtide
