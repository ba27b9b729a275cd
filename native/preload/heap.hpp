// Managed blocks: the pool, and the count of what the job has promised to keep.
#pragma once

#include "ledger/admission.hpp"
#include "platform/sync.hpp"
#include "pool/pool.hpp"

namespace ebbtide::preload {

struct Process;

// Allocating and freeing take the pool lock alone, and make no system call unless the job is full.
class Heap {
 public:
  // Lazy blocks cost nothing until written, so they are granted whatever the disk has left.
  enum class Kind : std::uint8_t { kPromised, kLazy };

  explicit Heap(Process& process);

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
  void add_mapped(Range range, Range reservation);
  void remove_mapped(Range range, Range reservation);
  // To a trace or a plan, a mapping is one block for as long as any of it is left.
  void trace_mapped(Range range);
  void trace_unmapped(Range range);

  std::uint64_t allocations() const { return allocations_.load(std::memory_order_relaxed); }

  Mutex& lock() { return lock_; }
  // With the lock held. From a fork on, the blocks so far are promised page by page, for whichever
  // processes still have them. Their live bytes stay on the parent's account.
  void before_fork();
  void start_child();

 private:
  // A block's tag: its kind in the lowest bit, and above that how many forks came before it.
  using Tag = std::uint32_t;
  Tag new_tag(Kind kind) const { return forks_ << 1 | static_cast<Tag>(kind); }
  static bool is_lazy(Tag tag) { return static_cast<Kind>(tag & 1) == Kind::kLazy; }
  bool is_inherited(Tag tag) const { return tag >> 1 < forks_before_birth_; }
  bool is_promised_as_bytes(Tag tag) const { return tag == new_tag(Kind::kPromised); }

  Pool& pool_at(Address address) { return address < large_start_ ? small_ : large_; }
  std::uint32_t prepare_to_trace();
  void wait_for_journal();
  bool admit(std::size_t size);
  Tag tag_of(Range reservation) const;
  void add(Range range, Tag tag);
  void remove(Range range, Tag tag);
  void count(std::int64_t bytes, Tag tag);
  void unwire(Range freed);

  Process& process_;
  Mutex lock_;
  // Small blocks have pages of their own, so that they keep no large block's page alive.
  Address large_start_;
  Pool small_;
  Pool large_;
  Admission admission_;
  std::uint32_t forks_ = 0;  // of this process and its ancestors
  std::uint32_t forks_before_birth_ = 0;
  std::int64_t live_ = 0;
  std::int64_t peak_ = 0;
  std::atomic<std::uint64_t> allocations_{0};
  std::atomic<bool> journal_is_stuck_{false};
};

}  // namespace ebbtide::preload
