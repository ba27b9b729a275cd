// Managed blocks: the pool, and the count of what the job has promised to keep.
#pragma once

#include "base/sync.hpp"
#include "pool/pool.hpp"

namespace ebbtide::guest {

struct Guest;

// Allocating and freeing take the pool lock alone, and make no system call.
class Heap {
 public:
  // Lazy blocks cost nothing until written, so they are granted whatever the disk has left.
  enum class Kind : std::uint8_t { kPromised, kLazy };

  explicit Heap(Guest& guest);

  // Null if the block cannot be had.
  void* allocate(std::size_t size, std::size_t alignment, Kind kind);
  void* allocate_zeros(std::size_t size);
  // These abort on a pointer that starts no block, as libc does.
  void free(void* block);
  std::size_t size_of(void* block);
  [[nodiscard]] bool resize_in_place(void* block, std::size_t size);
  // 0 if there is none. Linear in the blocks.
  std::size_t size_of_large_block_at(Address address);

  // For file mappings. A reservation is whole pages, of which only the mapped parts are live.
  std::optional<Range> reserve(std::size_t size);
  void unreserve(Range reservation);
  void add_mapped(Range range);
  void remove_mapped(Range range);
  // To a trace or a plan, a mapping is one block for as long as any of it is left.
  void trace_mapped(Range range);
  void trace_unmapped(Range range);

  // Recomputes how much more this process may be promised.
  void refresh_allowance();
  std::uint64_t allocations() const { return allocations_.load(std::memory_order_relaxed); }

  Mutex& lock() { return lock_; }
  // What came with a fork stays on the parent's account.
  void start_child();

 private:
  Pool& pool_at(Address address) { return address < large_start_ ? small_ : large_; }
  std::uint32_t prepare_to_trace();
  void wait_for_journal();
  bool admit(std::size_t size);
  std::int64_t memory_room() const;
  void add(Range range, Kind kind);
  void remove(Range range, Kind kind);
  void publish();
  void unwire(Range freed);

  Guest& guest_;
  Mutex lock_;
  // Small blocks have pages of their own, so that they keep no large block's page alive.
  Address large_start_;
  Pool small_;
  Pool large_;
  std::int64_t live_ = 0;
  std::int64_t promised_ = 0;
  std::int64_t peak_ = 0;
  std::atomic<std::int64_t> allowance_{0};
  std::atomic<std::uint64_t> allocations_{0};
  std::atomic<bool> journal_is_stuck_{false};
};

}  // namespace ebbtide::guest
