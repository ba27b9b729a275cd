// Each thread keeps a few freed blocks for its next requests, so that most calls of malloc() and
// free() take no lock. Small blocks are kept as slots of slabs, by size class. Medium blocks are
// kept as they came from glibc or the heap. Any thread may keep a block, whichever allocated it.
//
// A thread may always keep two slots of a class. Room for more comes out of one allowance for the
// process (budget/cache_allowance.hpp). Nothing here is signal-safe, so callers defer signals.
#pragma once

#include "preload/budget/cache_allowance.hpp"
#include "preload/engine/arena.hpp"
#include "preload/memory/block_map.hpp"
#include "preload/memory/slabs.hpp"

namespace ebbtide::preload {

// Medium blocks are above kLargestSmall and up to this, which is below what the planner counts.
inline constexpr std::size_t kLargestMedium = 128 * kKiB;
static_assert(kLargestSmall >= BlockMap::kUnit);

constexpr bool is_medium(std::size_t size) {
  return size > kLargestSmall && size <= kLargestMedium;
}

struct MediumRequest {
  std::size_t size;
  std::size_t alignment;
  bool is_paged;

  // The block may be up to an eighth too large.
  bool is_met_by(Range block) const {
    return size <= block.size && block.size - size <= size / 8 &&
           (block.start & (alignment - 1)) == 0 && arena().contains(block.start) == is_paged;
  }
};

class ThreadCache {
 public:
  // These are the fast paths. They call nothing, and use only the blocks and room that are there.
  bool has_slot(SizeClass size_class) const { return tops_[size_class] != bottoms_[size_class]; }
  void* pop_slot(SizeClass size_class) {
    const Slot slot = *--tops_[size_class];
    *slot.state = SlotState::kLive;
    return slot.block;
  }
  bool has_room(SizeClass size_class) const { return tops_[size_class] != limits_[size_class]; }
  void push_slot(SizeClass size_class, Slot slot) {
    *tops_[size_class]++ = slot;
    *slot.state = SlotState::kCached;
  }
  bool newest_medium_suits(const MediumRequest& request) const {
    return medium_count_ != 0 && request.is_met_by(medium_[medium_count_ - 1]);
  }
  void* pop_medium() {
    const Range block = medium_[--medium_count_];
    medium_bytes_ -= block.size;
    block_map.set(block.start, BlockMap::Entry(block.start, block.size, false));
    return bytes_at(block.start);
  }
  bool has_room_for_medium(std::size_t size) const {
    return medium_count_ < medium_.size() && medium_bytes_ + size <= medium_room_ &&
           !is_memory_short.load(std::memory_order_relaxed);
  }
  // The block must be live, in the block map, and not wired.
  void push_medium(Range block) {
    medium_[medium_count_++] = block;
    medium_bytes_ += block.size;
    block_map.set(block.start, BlockMap::Entry(block.start, block.size, true));
  }

  // Null if there is no memory for a slab.
  void* allocate_small(SizeClass size_class);
  void free_small(SizeClass size_class, Slot slot);

  // Null if no cached block suits.
  void* take_medium(const MediumRequest& request);
  // The block must be live, and in the block map.
  void free_medium(Range block);

  // Gives back every block, and all the room.
  void empty();
  // The same, for good.
  void end();
  // The other threads are gone there. Their blocks are lost, but their room is not.
  void after_fork_in_child() const;

 private:
  enum class Stage : std::uint8_t { kUnused, kOpen, kEnded };

  std::size_t count(SizeClass size_class) const { return tops_[size_class] - bottoms_[size_class]; }
  std::size_t capacity(SizeClass size_class) const {
    return limits_[size_class] - bottoms_[size_class];
  }
  bool open();
  bool take_room(std::size_t bytes);
  void empty_if_over_allowance();
  bool grow(SizeClass size_class);
  bool make_room_for_medium(std::size_t size);
  void release_oldest_medium();

  // Each class has a stack of slots, its bin.
  std::array<Slot*, kSizeClasses> tops_{}, bottoms_{}, limits_{};
  std::array<Range, 8> medium_{};  // the newest is last
  std::size_t medium_count_ = 0;
  std::size_t medium_bytes_ = 0;
  std::size_t medium_room_ = 0;
  std::size_t room_ = 0;  // what this thread has of the allowance
  ShardId shard_ = 0;
  Stage stage_ = Stage::kUnused;
};

inline thread_local constinit ThreadCache thread_cache{};

// While this is false, threads take no more slots from slabs, and their caches get no more room.
inline constinit std::atomic<bool> is_caching{false};
// `end_thread` is called as a thread with a cache ends, and must call that cache's end().
// Only the first call of either of these can start caching.
void start_caching(void (*end_thread)(void*));
void stop_caching();

}  // namespace ebbtide::preload
