#include "storage/spill_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>

#include "ledger/timing.hpp"

namespace ebbtide {

Status SpillStore::open() {
  const JobSettings& settings = account_.ledger().settings();
  // Direct I/O keeps the spilled pages out of the page cache, which is charged to the job.
  direct_ = !settings.spills_to_page_cache &&
            file_.open(settings.spill_path.data(), O_RDWR | O_DIRECT) == 0;
  if (!direct_) {
    EBBTIDE_TRY(status_of(file_.open(settings.spill_path.data(), O_RDWR), Failure::kLedger));
  }
  file_.call(SYS_fadvise64, 0, 0, POSIX_FADV_RANDOM);
  struct stat found{};
  EBBTIDE_TRY(status_of(file_.call(SYS_fstat, &found), Failure::kLedger));
  device_ = found.st_dev;
  inode_ = found.st_ino;
  return {};
}

Status SpillStore::write(Slot slot, std::size_t offset, const std::byte* from, std::size_t size) {
  EBBTIDE_TRY(check_ownership());
  EBBTIDE_TRY(allocate_through(slot));
  const std::int64_t at = position(slot) + static_cast<std::int64_t>(offset);
  EBBTIDE_TRY(status_of(transfer(SYS_pwrite64, at, address_of(from), size), Failure::kSpillWrite));
  account_.ledger().totals().spill_written_bytes += static_cast<std::int64_t>(size);
  return status_of(leave_page_cache(at, size, true), Failure::kSpillWrite);
}

Status SpillStore::read(Slot slot, std::size_t offset, std::byte* to, std::size_t size) {
  const std::int64_t at = position(slot) + static_cast<std::int64_t>(offset);
  EBBTIDE_TRY(status_of(transfer(SYS_pread64, at, address_of(to), size), Failure::kSpillRead));
  account_.ledger().totals().spill_read_bytes += static_cast<std::int64_t>(size);
  return status_of(leave_page_cache(at, size, false), Failure::kSpillRead);
}

// A raw system call can close our descriptors unseen. Then the number may be the user's file, or
// our slots another process's. Reads are covered by their checksums.
Status SpillStore::check_ownership() {
  struct stat found{};
  const bool ours = file_.call(SYS_fstat, &found) == 0 && found.st_dev == device_ &&
                    found.st_ino == inode_ && account_.is_valid();
  return ours ? Status{} : Status{Failure::kLedger, EBADF};
}

// Writes that extend a file take turns, and fragment it. It grows by whole chunks of the largest
// size that ext4 aligns on the disk: a virtual disk took unaligned pages a fifth slower.
Status SpillStore::allocate_through(Slot slot) {
  constexpr std::int64_t kChunk = 32 * kMiB;
  const JobSettings& settings = account_.ledger().settings();
  Tally& allocated = account_.ledger().totals().slots_allocated;
  const std::int64_t first = allocated;
  if (slot < first) return {};
  const std::int64_t needed = slot + std::int64_t{1};
  const std::int64_t chunk = std::max<std::int64_t>(kChunk / settings.page_size, 1);
  const std::int64_t chunk_end = (slot / chunk + 1) * chunk;
  long result = 0;
  for (const std::int64_t end : {std::min<std::int64_t>(chunk_end, settings.slots), needed}) {
    result = file_.call(SYS_fallocate, 0, position(first), position(end - first));
    if (result == 0 || result == -EOPNOTSUPP || result == -EINTR) {
      raise_to(allocated, end);
      return {};
    }
  }
  return status_of(result, Failure::kSpillWrite);
}

long SpillStore::transfer(long call, std::int64_t at, Address buffer, std::size_t size) {
  const sys::Nanoseconds start = sys::now();
  bool direct = direct_;
  for (std::size_t done = 0; done < size;) {
    const long moved = file_.call(call, buffer + done, size - done, at + done);
    if (moved > 0) {
      done += moved;
    } else if (moved == -EINVAL && direct) {
      // Some file systems take the flag and refuse the calls.
      file_.call(SYS_fcntl, F_SETFL, 0);
      direct_ = direct = false;
    } else if (moved != -EINTR) {
      return moved == 0 ? -EIO : moved;
    }
  }
  record_transfer(account_.ledger().totals(), sys::now() - start);
  return 0;
}

long SpillStore::leave_page_cache(std::int64_t at, std::size_t size, bool written) {
  if (direct_ || account_.ledger().settings().spills_to_page_cache) return 0;
  const long synced = written ? file_.call(SYS_fdatasync) : 0;
  file_.call(SYS_fadvise64, at, size, POSIX_FADV_DONTNEED);
  return synced;
}

}  // namespace ebbtide
