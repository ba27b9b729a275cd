// Small blocks lie in slabs, each cut into slots of one size. A block has no header and is on no
// list: all that is known of it is one byte of state. A slab goes back as soon as it is empty.
//
// Slabs are divided among shards, each with a lock, so that threads seldom share a lock or a cache
// line of states. A holder of a shard's lock may fault, but takes no other lock itself. Nothing
// here is signal-safe, so callers defer the program's signals.
#pragma once

#include <span>

#include "preload/memory/size_classes.hpp"

namespace ebbtide::preload {

// Whoever holds a slot moves it between cached and live, without a lock.
enum class SlotState : std::uint8_t { kFree, kCached, kLive, kUnusable };

struct Slot {
  void* block;
  SlotState* state;
};

using ShardId = std::uint8_t;

struct Slab {
  static constexpr std::size_t kCacheLine = 64;

  // The slot of the live block that starts there. False if there is none.
  bool find_live(void* block, Slot& slot) const {
    // The high half is the quotient, and the low half is this small only if there is no remainder.
    const std::uint64_t product = (address_of(block) - start) * reciprocal;
    slot = {block, states + (product >> 32)};
    return __builtin_expect(static_cast<std::uint32_t>(product) < reciprocal, true) &&
           __builtin_expect(*slot.state == SlotState::kLive, true);
  }

  Address start;
  SlotState* states;
  std::uint64_t reciprocal;  // 2^32 over the size of a slot, rounded up
  std::uint32_t size;
  SizeClass size_class;
  ShardId shard;
  std::uint16_t usable_slots;

  // These need the shard's lock.
  std::uint16_t free_slots;
  std::uint16_t cursor;  // where the search for free slots goes on
  bool is_listed;
  Slab* previous;
  Slab* next;

  // This record is never paged. The states of smaller slots than fit here would be too much for
  // that, so they lie in the slab itself.
  alignas(kCacheLine) std::array<SlotState, 2 * kCacheLine> own_states;
};

// Gives a thread the shard with the fewest threads.
ShardId enter_shard();
void leave_shard(ShardId shard);

// Takes free slots as cached ones, and says how many. Their addresses mostly rise.
std::size_t take_slots(ShardId shard, SizeClass size_class, std::span<Slot> slots);
// False if there is no memory for it. This may start the budget monitor, and so call malloc.
[[nodiscard]] bool add_slab(ShardId shard, SizeClass size_class);
// Makes cached slots free, whichever shards they are from.
void return_slots(std::span<const Slot> slots);

// These surround a fork.
void lock_shards();
void unlock_shards();

}  // namespace ebbtide::preload
