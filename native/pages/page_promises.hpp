// The pages that admission counts one by one, and not as a block's bytes.
//
// Those are the pages of blocks that have been through a fork, and written pages of zeros and file
// mappings. Each has an id in the ledger. A fork shares the id, so the job counts the page once for
// as long as any process has it. A process that writes to a shared page takes an id of its own.
#pragma once

#include "ledger/account.hpp"
#include "pages/occupancy.hpp"

namespace ebbtide {

// Takes no lock and makes no system call. Each call needs the pool lock, which keeps forks away,
// though for note_write() the residency lock will do too. If the ledger has no id left, the job is
// over its capacity anyway.
class PagePromises {
 public:
  PagePromises(Account& account, const Occupancy& occupancy)
      : account_(account), occupancy_(occupancy) {}
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  // Counts every page under the range from now on.
  void promise(Range range);
  // Counts the free pages under the range from their first write. Call it before occupying them.
  void promise_when_written(Range range);
  void note_write(Address address) {
    if (pages_in_use_.load(std::memory_order_relaxed) != 0) take_own_id(page_at(address));
  }
  // Stops counting the pages under the range that have become free.
  void release_free(Range range) {
    if (pages_in_use_.load(std::memory_order_relaxed) != 0) release_each_free(range);
  }

 private:
  // An entry is one of these, or kFirstId plus the page's id.
  static constexpr std::uint32_t kNone = 0, kUnwritten = 1, kFirstId = 2;

  PageIndex page_at(Address address) const { return (address - base_) >> shift_; }
  void take_own_id(PageIndex page);
  void replace_with_new_id(PageIndex page, std::uint32_t entry);
  void release_each_free(Range range);
  void release_id(std::uint32_t entry);
  void count_pages(std::int64_t change);

  Account& account_;
  const Occupancy& occupancy_;
  Address base_ = 0;
  int shift_ = 0;
  MappedArray<std::atomic<std::uint32_t>> entries_;
  std::atomic<std::int64_t> pages_in_use_{0};  // entries that are not kNone
};

}  // namespace ebbtide
