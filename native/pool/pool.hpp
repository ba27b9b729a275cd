// The pool decides at which addresses blocks go. It works on integers and never touches a block.
//
// The address space is cut into slabs, each for one stream and region, and slabs are cut into
// blocks. A block is *live* until it is freed. It is then *held* for as long as a stream may still
// touch it, and after that its range is free.
//
// The pool runs inside malloc, so its metadata is mapped directly. A call that cannot get more
// metadata fails before it changes anything. The pool has no lock: its owner makes one call at a
// time, and keeps signal handlers from entering it during a call.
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
  // The constructor maps nothing, so it cannot fail.
  explicit Pool(const PoolConfig& config);

  // Takes the low end of the smallest free range that fits, in the request's stream and region.
  // Among equal ranges the lowest wins. If none fits, it tries in turn: held blocks whose uses have
  // completed, a new slab, a new slab after releasing idle ones, and the same stream's other
  // region.
  std::optional<Block> allocate(const Request& request);

  // Returns the freed block, or nullopt if no live block starts there. It needs no new metadata,
  // and ignores the reference count. A block with pending uses is held until they end.
  std::optional<Block> free(Address start);

  // Returns the live block that starts there.
  std::optional<Block> find(Address start) const;

  // Grows or shrinks a block in place. Returns nullopt if it cannot.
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
  // Ends those uses only for the blocks of `waiter`, whose later work the caller has queued behind
  // `point`. The released ranges are safe for that stream, although the point may not have passed.
  void order_after(StreamId waiter, StreamPoint point);

  // Each returns the resulting count. It returns nullopt, and changes nothing, if no live block
  // starts there, or if the count would go negative or overflow. Counts start at 0, and reaching 0
  // frees nothing.
  std::optional<std::uint32_t> references(Address start) const;
  std::optional<std::uint32_t> set_references(Address start, std::uint32_t count);
  std::optional<std::uint32_t> add_references(Address start, std::uint32_t count);
  std::optional<std::uint32_t> subtract_references(Address start, std::uint32_t count);

  // A growth unit of 0 stands for the whole space.
  std::size_t growth_unit(Region region) const;
  void set_growth_unit(Region region, std::size_t bytes);
  // Releases the entirely free slabs of drained streams, and returns their bytes. It takes time in
  // proportion to the number of slabs.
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
      if (segment.state == pool::State::kFree && segment.subpool != pool::kOutsideSlabs) {
        visit(Extent{segment.range, pool::region_of(segment.subpool),
                     pool::stream_of(segment.subpool)});
      }
    }
  }
  template <class Visit>  // void(const Extent&)
  void for_each_slab(Visit visit) const {
    for (SegmentId id = segments_.first(); id != pool::kNone; id = segments_[id].next) {
      if (segments_[id].starts_slab) visit(slab_at(id));
    }
  }

  std::size_t granule() const { return granule_; }
  PoolStats stats() const;
  // Each peak restarts from its present value.
  void reset_peaks();

  // Returns null if the invariant holds, and otherwise says what is broken. It visits every record.
  const char* check() const;

 private:
  using Subpool = pool::Subpool;
  using SegmentId = pool::SegmentId;

  // A valid request, rounded to granules.
  struct RoundedRequest {
    std::size_t size;
    std::size_t alignment;
    Subpool subpool;
  };

  // pool_inline.hpp: the steps that the operations share.
  inline std::optional<std::size_t> rounded_size(std::size_t size) const;
  inline std::optional<RoundedRequest> validate(const Request& request) const;
  inline bool reserve(Subpool subpool, std::size_t blocks);
  inline SegmentId best_fit(const RoundedRequest& wanted) const;
  inline SegmentId cut_out(SegmentId id, const RoundedRequest& wanted);
  inline SegmentId place(const RoundedRequest& wanted);
  inline void free_or_hold(SegmentId id);
  inline void make_free(SegmentId id);
  inline void add_used(std::size_t bytes);

  // slabs.cpp
  bool open_subpool(Subpool subpool);
  SegmentId find_or_grow(const RoundedRequest& wanted);
  SegmentId add_slab(const RoundedRequest& wanted);
  Extent slab_at(SegmentId first) const;

  // reshape.cpp
  bool extend(SegmentId id, std::size_t extra);
  bool can_keep(Range block, std::span<const Range> keep) const;
  bool reserve_splits(SegmentId id, std::size_t splits);
  SegmentId split_live(SegmentId id, std::size_t size);

  // held_blocks.cpp
  void end_use(pool::UseId use);

  // check.cpp
  const char* check_address_order() const;
  const char* check_totals() const;
  const char* check_slabs() const;
  const char* check_size_indexes() const;

  Block block_of(SegmentId id) const {
    const pool::Segment& segment = segments_[id];
    return {segment.range, segment.tag, pool::region_of(segment.subpool),
            pool::stream_of(segment.subpool), segment.first_use != pool::kNone};
  }

  std::size_t granule_;
  Range space_;
  std::size_t common_unit_ = 0;
  std::size_t persistent_unit_ = 0;
  PoolOwner* owner_;

  pool::Segments segments_;
  MappedArray<pool::SizeIndex> free_by_subpool_;
  pool::AddressMap live_;
  pool::PendingUses uses_;
  SegmentId newest_slab_ = pool::kNone;
  PoolStats stats_;  // stats() fills in the derived fields
};

}  // namespace ebbtide
