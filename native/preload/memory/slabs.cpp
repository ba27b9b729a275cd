#include "preload/memory/slabs.hpp"

#include <cstring>
#include <utility>

#include "platform/memory.hpp"
#include "platform/sync.hpp"
#include "preload/memory/block_map.hpp"
#include "preload/memory/block_sources.hpp"

namespace ebbtide::preload {
namespace {

// The last of them may be cut short by the slab's end.
std::size_t slot_count(const Slab& slab) {
  const std::size_t slot_size = kSlotSizes[slab.size_class];
  return (kSlabSize + slot_size - 1) / slot_size;
}

void set_entries(const Slab& slab, BlockMap::Entry entry) {
  for (Address at = slab.start; at < slab.start + slab.size; at += BlockMap::kUnit) {
    block_map.set(at, entry);
  }
}

// Sets every slot's state. This touches the slab if the states lie there.
void cut_into_slots(Slab& slab) {
  const std::size_t slot_size = kSlotSizes[slab.size_class];
  const std::size_t count = slot_count(slab), whole = slab.size / slot_size;
  std::size_t first_taken = 0, taken = 0;
  slab.states = slab.own_states.data();
  if (count > slab.own_states.size()) {
    // Their place varies, or the states of all slabs would compete for the same cache sets.
    constexpr std::size_t kPlaces = 16;
    taken = (count + slot_size - 1) / slot_size;
    first_taken = slab.start / kSlabSize % kPlaces * (whole - taken) / kPlaces;
    slab.states = reinterpret_cast<SlotState*>(slab.start + first_taken * slot_size);
  }
  std::fill_n(slab.states, whole, SlotState::kFree);
  std::fill_n(slab.states + first_taken, taken, SlotState::kUnusable);
  std::fill_n(slab.states + whole, count - whole, SlotState::kUnusable);
  slab.free_slots = slab.usable_slots = whole - taken;
}

// The slab must have a free slot.
Slot take_slot(Slab& slab, std::size_t count) {
  std::size_t index = slab.cursor;
  while (index == count || slab.states[index] != SlotState::kFree) {
    const void* found = std::memchr(slab.states + index, int(SlotState::kFree), count - index);
    index = found != nullptr ? static_cast<const SlotState*>(found) - slab.states : 0;
  }
  slab.states[index] = SlotState::kCached;
  slab.cursor = index + 1;
  --slab.free_slots;
  return {bytes_at(slab.start + index * kSlotSizes[slab.size_class]), slab.states + index};
}

struct alignas(Slab::kCacheLine) Shard {
  void list(Slab& slab) {
    slab.is_listed = true;
    slab.previous = nullptr;
    slab.next = std::exchange(with_room[slab.size_class], &slab);
    if (slab.next != nullptr) slab.next->previous = &slab;
  }

  void unlist(Slab& slab) {
    slab.is_listed = false;
    (slab.previous != nullptr ? slab.previous->next : with_room[slab.size_class]) = slab.next;
    if (slab.next != nullptr) slab.next->previous = slab.previous;
  }

  Slab* new_record() {
    if (spare_records != nullptr) return std::exchange(spare_records, spare_records->next);
    if (unused_records.empty()) {
      constexpr std::size_t kBatch = 1024;
      auto* batch = static_cast<Slab*>(sys::map_private(kBatch * sizeof(Slab)));
      if (batch == nullptr) return nullptr;
      unused_records = {batch, kBatch};
    }
    return std::exchange(unused_records, unused_records.subspan(1)).data();
  }

  // Returns the slab's memory if that has become empty, for the caller to release.
  Range free_slot(Slab& slab, SlotState& state) {
    state = SlotState::kFree;
    if (++slab.free_slots != slab.usable_slots) {
      // A few holes are not worth filling: new blocks would keep a slab of old ones in memory.
      if (!slab.is_listed && slab.free_slots >= slab.usable_slots / 8) list(slab);
      return {};
    }
    if (slab.is_listed) unlist(slab);
    set_entries(slab, {});
    slab.next = std::exchange(spare_records, &slab);
    return {slab.start, slab.size};
  }

  Mutex lock;
  std::atomic<std::uint32_t> threads{0};
  std::array<Slab*, kSizeClasses> with_room{};
  Slab* spare_records = nullptr;
  std::span<Slab> unused_records;
};

constinit std::array<Shard, 16> shards;

}  // namespace

ShardId enter_shard() {
  Shard* shard =
      std::ranges::min_element(shards, {}, [](const Shard& each) { return each.threads.load(); });
  ++shard->threads;
  return shard - shards.data();
}

void leave_shard(ShardId shard) { --shards[shard].threads; }

std::size_t take_slots(ShardId id, SizeClass size_class, std::span<Slot> slots) {
  Shard& shard = shards[id];
  const Locked locked(shard.lock);
  std::size_t taken = 0;
  while (taken < slots.size() && shard.with_room[size_class] != nullptr) {
    Slab& slab = *shard.with_room[size_class];
    const std::size_t count = slot_count(slab);
    while (taken < slots.size() && slab.free_slots != 0) slots[taken++] = take_slot(slab, count);
    if (slab.free_slots == 0) shard.unlist(slab);
  }
  return taken;
}

bool add_slab(ShardId id, SizeClass size_class) {
  const sys::KeepErrno keep;
  const std::size_t slot_size = kSlotSizes[size_class];
  const Range memory = obtain_slab_memory(slot_size);
  if (memory.empty()) return false;
  Shard& shard = shards[id];
  std::unique_lock locked(shard.lock);
  const bool has_entries = block_map.reserve(memory.start) && block_map.reserve(memory.end() - 1);
  Slab* slab = has_entries ? shard.new_record() : nullptr;
  locked.unlock();
  if (slab == nullptr) {
    release_memory(memory);
    return false;
  }
  slab->start = memory.start;
  slab->size = memory.size;
  slab->reciprocal = UINT32_MAX / slot_size + 1;
  slab->size_class = size_class;
  slab->shard = id;
  slab->cursor = 0;
  cut_into_slots(*slab);
  set_entries(*slab, BlockMap::Entry(slab, size_class));
  locked.lock();
  shard.list(*slab);
  return true;
}

void return_slots(std::span<const Slot> slots) {
  const auto slab_of = [](Slot slot) { return &block_map.find(address_of(slot.block)).slab(); };
  for (auto slot = slots.begin(); slot != slots.end();) {
    const ShardId id = slab_of(*slot)->shard;
    Range emptied;
    {
      const Locked locked(shards[id].lock);
      for (; slot != slots.end() && emptied.empty(); ++slot) {
        Slab* slab = slab_of(*slot);
        if (slab->shard != id) break;
        emptied = shards[id].free_slot(*slab, *slot->state);
      }
    }
    if (!emptied.empty()) release_memory(emptied);
  }
}

void lock_shards() {
  for (Shard& shard : shards) shard.lock.lock();
}

void unlock_shards() {
  for (Shard& shard : shards) shard.lock.unlock();
}

}  // namespace ebbtide::preload
