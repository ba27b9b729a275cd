// The job's spill file: one unlinked file of page-sized slots, which the ledger hands out.
#pragma once

#include "ledger/account.hpp"

namespace ebbtide {

// Signal-safe, and usable from many threads. Buffers, offsets and sizes are 4 KiB-aligned.
class SpillStore {
 public:
  explicit SpillStore(Account& account) : account_(account) {}
  Status open();

  Status write(Slot slot, std::size_t offset, const std::byte* from, std::size_t size);
  Status read(Slot slot, std::size_t offset, std::byte* to, std::size_t size);

  Descriptor& file() { return file_; }

 private:
  std::int64_t position(std::int64_t slot) const {
    return slot * account_.ledger().settings().page_size;
  }
  Status check_ownership();
  Status allocate_through(Slot slot);
  long transfer(long call, std::int64_t at, Address buffer, std::size_t size);
  long leave_page_cache(std::int64_t at, std::size_t size, bool written);

  Account& account_;
  Descriptor file_;
  std::atomic<bool> direct_{false};
  std::uint64_t device_ = 0;
  std::uint64_t inode_ = 0;
};

}  // namespace ebbtide
