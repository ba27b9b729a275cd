#include "preload/memory/thread_cache.hpp"

#include <pthread.h>

#include "preload/engine/engine.hpp"
#include "preload/memory/block_sources.hpp"
#include "preload/memory/known_callers.hpp"

namespace ebbtide::preload {
namespace {

constexpr std::size_t kFirstCapacity = 2;
constexpr std::size_t kMaxCapacity = 128;
constexpr std::size_t kMaxBinBytes = 32 * kKiB;
constexpr std::size_t kMaxMediumBytes = 4 * kLargestMedium;

constinit std::atomic<std::size_t> room_of_all_threads{0};
constinit pthread_key_t end_key{};
constinit std::atomic<bool> was_started_or_stopped{false};

// The heap must see the free of a wired block, to let its pages go again.
bool is_wired(Range block) {
  if (!arena().contains(block.start)) return false;
  Residency& residency = engine().residency;
  return residency.has_wires() && residency.is_wired(block);
}

void release_medium(Range block) {
  block_map.set(block.start, {});
  release_memory(block);
}

}  // namespace

void* ThreadCache::allocate_small(SizeClass size_class) {
  if (has_slot(size_class)) return pop_slot(size_class);
  empty_if_over_allowance();
  grow(size_class);
  while (!has_slot(size_class)) {  // adding a slab can enter malloc again, and so change the bin
    if (capacity(size_class) != 0) {
      Slot* bottom = bottoms_[size_class];
      tops_[size_class] += take_slots(shard_, size_class, {bottom, capacity(size_class) / 2});
      std::reverse(bottom, tops_[size_class]);
    } else if (Slot slot{}; take_slots(shard_, size_class, {&slot, 1}) != 0) {
      *slot.state = SlotState::kLive;
      return slot.block;
    }
    if (!has_slot(size_class) && !add_slab(shard_, size_class)) return nullptr;
  }
  return pop_slot(size_class);
}

void ThreadCache::free_small(SizeClass size_class, Slot slot) {
  if (has_room(size_class)) return push_slot(size_class, slot);
  empty_if_over_allowance();
  if (!grow(size_class)) {
    const std::size_t older = count(size_class) / 2;
    return_slots({bottoms_[size_class], older});
    tops_[size_class] = std::shift_left(bottoms_[size_class], tops_[size_class], older);
  }
  has_room(size_class) ? push_slot(size_class, slot) : return_slots({&slot, 1});
}

void* ThreadCache::take_medium(const MediumRequest& request) {
  Range* const end = medium_.data() + medium_count_;
  for (Range* block = end; block != medium_.data();) {
    if (!request.is_met_by(*--block)) continue;
    std::rotate(block, block + 1, end);
    return pop_medium();
  }
  return nullptr;
}

void ThreadCache::free_medium(Range block) {
  const bool is_kept =
      !is_wired(block) && (has_room_for_medium(block.size) || make_room_for_medium(block.size));
  is_kept ? push_medium(block) : release_medium(block);
}

bool ThreadCache::make_room_for_medium(std::size_t size) {
  empty_if_over_allowance();
  // A dead block could keep a whole page alive, and be written to the disk with it.
  if (is_memory_short.load(std::memory_order_relaxed) || !open()) {
    while (medium_count_ != 0) release_oldest_medium();
    return false;
  }
  const std::size_t wanted = std::min(medium_bytes_ + size, kMaxMediumBytes);
  if (wanted > medium_room_ && take_room(wanted - medium_room_)) medium_room_ = wanted;
  if (size > medium_room_) return false;
  while (medium_count_ == medium_.size() || medium_bytes_ + size > medium_room_) {
    release_oldest_medium();
  }
  return true;
}

void ThreadCache::release_oldest_medium() {
  const Range oldest = medium_[0];
  std::shift_left(medium_.begin(), medium_.begin() + medium_count_--, 1);
  medium_bytes_ -= oldest.size;
  release_medium(oldest);
}

// A bin grows each time that it runs empty or full, so only busy classes take room.
bool ThreadCache::grow(SizeClass size_class) {
  if (!open()) return false;
  const std::size_t slot_size = kSlotSizes[size_class], before = capacity(size_class);
  const std::size_t after =
      std::clamp(4 * before, kFirstCapacity, std::min(kMaxCapacity, kMaxBinBytes / slot_size));
  if (after == before) return false;
  if (before != 0 && !take_room((after - before) * (slot_size + sizeof(Slot)))) return false;
  const sys::KeepErrno keep;
  auto* slots = static_cast<Slot*>(glibc_malloc(after * sizeof(Slot)));
  if (slots == nullptr) return false;
  tops_[size_class] = std::copy(bottoms_[size_class], tops_[size_class], slots);
  limits_[size_class] = slots + after;
  glibc_free(std::exchange(bottoms_[size_class], slots));
  return true;
}

bool ThreadCache::take_room(std::size_t bytes) {
  std::size_t taken = room_of_all_threads.load(std::memory_order_relaxed);
  do {
    if (taken + bytes > cache_allowance.load(std::memory_order_relaxed)) return false;
  } while (!room_of_all_threads.compare_exchange_weak(taken, taken + bytes));
  room_ += bytes;
  return true;
}

void ThreadCache::empty_if_over_allowance() {
  if (room_ != 0 && room_of_all_threads.load(std::memory_order_relaxed) >
                        cache_allowance.load(std::memory_order_relaxed)) {
    empty();
  }
}

void ThreadCache::empty() {
  const sys::KeepErrno keep;
  for (std::size_t size_class = 0; size_class < kSizeClasses; ++size_class) {
    return_slots({bottoms_[size_class], tops_[size_class]});
    glibc_free(bottoms_[size_class]);
    tops_[size_class] = bottoms_[size_class] = limits_[size_class] = nullptr;
  }
  while (medium_count_ != 0) release_oldest_medium();
  medium_room_ = 0;
  room_of_all_threads -= std::exchange(room_, 0);
}

void ThreadCache::after_fork_in_child() const { room_of_all_threads = room_; }

// False if the thread is to keep nothing. That is so once it has begun to end, since nothing would
// empty the cache again.
bool ThreadCache::open() {
  if (!is_caching) return false;
  if (stage_ == Stage::kUnused) {
    stage_ = Stage::kEnded;
    if (pthread_setspecific(end_key, this) != 0) return false;
    stage_ = Stage::kOpen;
    shard_ = enter_shard();
  }
  return stage_ == Stage::kOpen;
}

void ThreadCache::end() {
  stage_ = Stage::kEnded;
  empty();
  leave_shard(shard_);
}

void start_caching(void (*end_thread)(void*)) {
  if (was_started_or_stopped.exchange(true)) return;
  is_caching = pthread_key_create(&end_key, end_thread) == 0;
}

void stop_caching() {
  was_started_or_stopped = true;
  is_caching = false;
  known_callers.clear();  // so that other threads hand out no more of what they have kept
  thread_cache.empty();
}

}  // namespace ebbtide::preload
