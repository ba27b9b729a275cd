// The job's spill file. It has no name, and is cut into page-sized slots that the ledger hands out.
#pragma once

#include "ledger/account.hpp"
#include "platform/async_io.hpp"
#include "storage/disk_speed.hpp"

namespace ebbtide {

// Signal-safe, and usable from many threads. Buffers, offsets and sizes are 4 KiB-aligned.
class SpillFile {
 public:
  explicit SpillFile(Account& account) : account_(account) {}
  Status open();

  Status write(Slot slot, std::size_t offset, const std::byte* from, std::size_t size);
  Status read(Slot slot, std::size_t offset, std::byte* to, std::size_t size);
  // Reads or writes all the parts, with as many under way at once as the kernel allows.
  Status transfer_parts(AsyncIo& io, bool writes, std::span<AsyncIo::Transfer> parts);
  // Takes the slot's room on the disk now, so that writing to it later does not fail for want of
  // it.
  Status allocate(Slot slot) {
    EBBTIDE_TRY(check_ownership());
    return allocate_through(slot);
  }
  std::int64_t position(std::int64_t slot) const {
    return slot * account_.ledger().settings().page_size;
  }

  Descriptor& descriptor() { return file_; }
  const DiskSpeed& speed() const { return speed_; }

 private:
  bool bypasses_cache() const {
    return direct_ && !account_.ledger().settings().direct_io_is_buffered;
  }
  Status check_ownership();
  Status allocate_through(Slot slot);
  template <class Call>
  long transfer(std::size_t size, Call call);
  long leave_page_cache(std::int64_t at, std::size_t size, bool written);

  Account& account_;
  Descriptor file_;
  DiskSpeed speed_;
  std::atomic<bool> direct_{false};
  FileIdentity identity_;
};

}  // namespace ebbtide
