// The managed blocks: where each lies, and how much the job has promised to keep for them.
//
// The common allocation or free takes only the pool lock, and makes no system call. These cases do
// make system calls, and take the residency lock: zeroing for calloc(), a request that the job has
// no room for, and freeing wired memory. Tracing and starting the budget monitor make some too.
// Nothing here is signal-safe, so callers defer or block the program's signals.
#pragma once

#include "ledger/admission.hpp"
#include "platform/sync.hpp"
#include "pool/pool.hpp"
#include "preload/engine/engine.hpp"
#include "preload/support/global.hpp"

namespace ebbtide::preload {

[[noreturn]] void abort_on_bad_pointer(const char* call);

class Heap {
 public:
  // Lazy blocks cost nothing until written, so they are granted whatever the disk has left.
  enum class Kind : std::uint8_t { kPromised, kLazy };
  // A block's tag: its kind in the lowest bit, and above that how many forks came before it.
  using Tag = std::uint32_t;

  struct Origin {
    std::size_t size;
    PythonLine line;
  };

  explicit Heap(Engine& engine);

  // Null if the block cannot be had.
  void* allocate(std::size_t size, std::size_t alignment, Kind kind);
  void* allocate_zeros(std::size_t size);
  // A block for slots of small blocks. It counts as promised but is never refused, since a program
  // needs small blocks even to handle a refusal.
  void* allocate_slab(std::size_t size, std::size_t alignment);
  // These abort on a pointer that starts no block, as libc does.
  void free(void* block);
  std::size_t size_of(void* block);
  [[nodiscard]] bool resize_in_place(void* block, std::size_t size);
  // Of the large block that holds the address, if one does. Linear in the number of blocks.
  Origin origin_of(Address address);

  // These are for Regions. A reservation is whole pages, of which only the mapped parts are live.
  std::optional<Range> reserve(std::size_t size);
  void unreserve(Range reservation);
  void add_mapped(Range range, Range reservation);
  void remove_mapped(Range range, Range reservation);
  // These are for a reservation whose pages each count for the process that first touches them.
  [[nodiscard]] Tag add_touched(Range page);
  void remove_touched(Range page, Tag tag);
  // To a trace or a plan, a mapping is one block for as long as any of it is left.
  void trace_mapped(Range range);
  void trace_unmapped(Range range);

  // A trace records every block, and --torture evicts at every allocation.
  bool must_see_every_block() const {
    return evicts_at_each_allocation_ || ledger_.settings().tracing;
  }
  std::uint64_t allocations() const { return allocations_.load(std::memory_order_relaxed); }
  // Whether the process holds enough that it must be able to give some up. It takes no lock.
  bool needs_monitor() const;

  Mutex& lock() { return lock_; }
  // These need the lock held. After a fork, the earlier blocks are promised page by page, for
  // whichever processes still have them. Their live bytes stay on the parent's account.
  void before_fork();
  void after_fork_in_child();

 private:
  Tag new_tag(Kind kind) const { return forks_ << 1 | static_cast<Tag>(kind); }
  static bool is_lazy(Tag tag) { return static_cast<Kind>(tag & 1) == Kind::kLazy; }
  bool is_inherited(Tag tag) const { return tag >> 1 < inherited_forks_; }
  bool is_promised_as_bytes(Tag tag) const { return tag == new_tag(Kind::kPromised); }

  Pool& pool_at(Address address) {
    return address >= large_start_ ? large_ : address >= slabs_start_ ? slabs_ : small_;
  }
  void* place(Pool& pool, Request request, std::size_t size, Kind kind);
  std::uint32_t prepare_to_trace();
  void wait_for_journal();
  bool admit(std::size_t size);
  Tag tag_of(Range reservation) const;
  void add(Range range, Tag tag);
  void remove(Range range, Tag tag);
  void count(std::int64_t bytes, Tag tag);
  void unwire(Range freed);

  Ledger& ledger_;
  Residency& residency_;
  const std::size_t page_size_;
  const bool evicts_at_each_allocation_;
  Mutex lock_;  // the pool lock
  // Small blocks have pages of their own, so that they keep no large block's page alive. So have
  // slabs, which then lie in the order of their age, and so go cold together.
  Address slabs_start_;
  Address large_start_;
  Pool small_;
  Pool slabs_;
  Pool large_;
  Admission admission_;
  std::uint32_t forks_ = 0;            // of this process and its ancestors
  std::uint32_t inherited_forks_ = 0;  // `forks_` when this process began
  std::int64_t live_ = 0;
  std::int64_t peak_ = 0;
  std::int64_t trough_ = 0;  // of `live_`, since the peak was last reported
  std::atomic<std::uint64_t> allocations_{0};
  std::atomic<bool> journal_is_stuck_{false};
};

inline constinit Global<Heap> global_heap;
inline Heap& heap() { return global_heap.get(); }

}  // namespace ebbtide::preload
