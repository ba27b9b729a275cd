// Placement on plain integers: the pool decides where blocks go and never touches them.
//
// Slabs are cut from the space, each for one stream and region, and blocks from slabs. The pool
// runs inside malloc, so its metadata is mapped directly; a call that cannot get more fails before
// it changes anything. It is not thread-safe.
#pragma once

#include <optional>
#include <span>

#include "pool/address_map.hpp"
#include "pool/pending_uses.hpp"
#include "pool/segments.hpp"
#include "pool/size_index.hpp"
#include "pool/types.hpp"

namespace ebbtide {

class Pool {
 public:
  // Maps nothing, so it cannot fail.
  explicit Pool(const PoolConfig& config);

  // The low end of the smallest free range that fits, the lowest among equals, in the request's
  // stream and region. Failing that, in turn: ranges whose uses have completed, a new slab, a new
  // slab once idle ones are given up, and the same stream's other region.
  std::optional<Block> allocate(const Request& request);

  // The freed block; nullopt if no live block starts there. Needs no metadata. A block with
  // pending uses is held until they end. The reference count is not consulted.
  std::optional<Block> free(Address start);

  // The live block that starts there.
  std::optional<Block> find(Address start) const;

  // Grows or shrinks in place; nullopt if it cannot.
  std::optional<Block> resize(Address start, std::size_t size);

  // Places all the members back to back in one stream and region, or none of them. Each is an
  // ordinary block, lengthened if the next one's alignment demands. `blocks` has a slot for each.
  [[nodiscard]] bool allocate_group(std::span<const Request> members, std::span<Block> blocks);

  // Frees a block but for the ranges in `keep`, which become blocks with its tag, its pending uses
  // and no references. They must be ascending, disjoint, non-empty and inside the block, and start
  // on granules; their sizes are rounded up.
  [[nodiscard]] PoolOutcome free_except(Address start, std::span<const Range> keep);

  // Notes that a stream may touch a live block until that point.
  [[nodiscard]] PoolOutcome record_use(Address start, StreamPoint until);
  // Ends the uses that the owner reports complete.
  void poll();
  // Ends a stream's uses up to `point`, which the caller knows to be complete.
  void complete(StreamPoint point);
  // Ends them for the blocks of `waiter` only, whose later work the caller has queued behind
  // `point`. The ranges released are safe for that stream, though the point may not have passed.
  void order_after(StreamId waiter, StreamPoint point);

  // Each returns the resulting count; nullopt, with nothing changed, if no live block starts there
  // or the count would go negative or overflow. Counts start at 0, and reaching 0 frees nothing.
  std::optional<std::uint32_t> references(Address start) const;
  std::optional<std::uint32_t> set_references(Address start, std::uint32_t count);
  std::optional<std::uint32_t> add_references(Address start, std::uint32_t count);
  std::optional<std::uint32_t> subtract_references(Address start, std::uint32_t count);

  // 0 stands for the whole space.
  std::size_t growth_unit(Region region) const;
  void set_growth_unit(Region region, std::size_t bytes);
  // Gives up the wholly idle slabs of drained streams, and returns their bytes. Linear in slabs.
  std::size_t release_idle_slabs();

  // These go in address order, and `visit` must not change the pool.
  template <class Visit>  // void(const Block&)
  void for_each_block(Visit visit) const {
    for (SegmentId id = segments_.first(); id != pool::kNone; id = segments_[id].next) {
      if (segments_[id].state == pool::State::kLive) visit(block_of(id));
    }
  }
  template <class Visit>  // void(const Extent&)
  void for_each_free_range(Visit visit) const {
    for (SegmentId id = segments_.first(); id != pool::kNone; id = segments_[id].next) {
      const pool::Segment& segment = segments_[id];
      if (segment.state == pool::State::kFree && segment.lane != pool::kVacantLane) {
        visit(Extent{segment.range, pool::region_of(segment.lane), pool::stream_of(segment.lane)});
      }
    }
  }
  template <class Visit>  // void(const Extent&)
  void for_each_slab(Visit visit) const {
    for (SegmentId id = segments_.first(); id != pool::kNone; id = segments_[id].next) {
      if (segments_[id].opens_slab) visit(slab_at(id));
    }
  }

  std::size_t granule() const { return granule_; }
  PoolStats stats() const;
  // Each peak restarts from its present value.
  void reset_peaks();

  // Null if sound, else what is broken. Walks everything.
  const char* check() const;

 private:
  using Lane = pool::Lane;
  using SegmentId = pool::SegmentId;

  // A valid request, rounded to granules.
  struct Need {
    std::size_t size;
    std::size_t alignment;
    Lane lane;
  };

  // pool_inline.hpp: the steps that the operations share.
  inline std::optional<std::size_t> rounded(std::size_t size) const;
  inline std::optional<Need> need_of(const Request& request) const;
  inline bool reserve(Lane lane, std::size_t blocks);
  inline SegmentId best_fit(const Need& need) const;
  inline SegmentId carve(SegmentId id, const Need& need);
  inline SegmentId claim(const Need& need);
  inline void retire(SegmentId id);
  inline void make_free(SegmentId id);
  inline void add_used(std::size_t bytes);

  // slabs.cpp
  bool open_lane(Lane lane);
  SegmentId find_room(const Need& need);
  SegmentId add_slab(const Need& need);
  Extent slab_at(SegmentId first) const;

  // reshape.cpp
  bool extend(SegmentId id, std::size_t extra);
  bool can_keep(Range block, std::span<const Range> keep) const;
  bool reserve_splits(SegmentId id, std::size_t splits);
  SegmentId split_live(SegmentId id, std::size_t size);

  // held_blocks.cpp
  void end_use(pool::UseId use);

  // check.cpp
  const char* check_tiling() const;
  const char* check_totals() const;
  const char* check_slabs() const;
  const char* check_size_indexes() const;

  Block block_of(SegmentId id) const {
    const pool::Segment& segment = segments_[id];
    return {segment.range, segment.tag, pool::region_of(segment.lane),
            pool::stream_of(segment.lane), segment.first_use != pool::kNone};
  }

  std::size_t granule_;
  Range space_;
  std::size_t common_unit_ = 0;
  std::size_t persistent_unit_ = 0;
  PoolOwner* owner_;

  pool::Segments segments_;
  MappedArray<pool::SizeIndex> free_by_lane_;
  pool::AddressMap live_;
  pool::PendingUses uses_;
  SegmentId newest_slab_ = pool::kNone;
  PoolStats stats_;  // but for the fields that stats() derives
};

}  // namespace ebbtide
