#include "storage/spill_file.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>

#include "ledger/timing.hpp"

namespace ebbtide {

Status SpillFile::open() {
  const JobSettings& settings = account_.ledger().settings();
  // Direct I/O keeps the spilled pages out of the page cache, which is charged to the job.
  direct_ = !settings.spills_to_page_cache &&
            file_.open(settings.spill_path.data(), O_RDWR | O_DIRECT) == 0;
  if (!direct_) {
    EBBTIDE_TRY(status_of(file_.open(settings.spill_path.data(), O_RDWR), Failure::kLedger));
  }
  file_.advise(0, 0, POSIX_FADV_RANDOM);
  return status_of(file_.identify(identity_), Failure::kLedger);
}

Status SpillFile::write(Slot slot, std::size_t offset, const std::byte* from, std::size_t size) {
  EBBTIDE_TRY(allocate(slot));
  const std::int64_t at = position(slot) + static_cast<std::int64_t>(offset);
  const auto write_rest = [&](std::size_t done) {
    return file_.write_at(from + done, size - done, at + done);
  };
  EBBTIDE_TRY(status_of(transfer(size, write_rest), Failure::kSpillWrite));
  account_.ledger().totals().spill_written_bytes += static_cast<std::int64_t>(size);
  return status_of(leave_page_cache(at, size, true), Failure::kSpillWrite);
}

Status SpillFile::read(Slot slot, std::size_t offset, std::byte* to, std::size_t size) {
  const std::int64_t at = position(slot) + static_cast<std::int64_t>(offset);
  const auto read_rest = [&](std::size_t done) {
    return file_.read_at(to + done, size - done, at + done);
  };
  EBBTIDE_TRY(status_of(transfer(size, read_rest), Failure::kSpillRead));
  account_.ledger().totals().spill_read_bytes += static_cast<std::int64_t>(size);
  return status_of(leave_page_cache(at, size, false), Failure::kSpillRead);
}

Status SpillFile::transfer_parts(AsyncIo& io, bool writes, std::span<AsyncIo::Transfer> parts) {
  const std::int64_t page = account_.ledger().settings().page_size;
  JobTotals& totals = account_.ledger().totals();
  if (parts.size() > 1 && bypasses_cache()) {
    if (writes) {
      EBBTIDE_TRY(
          allocate(std::ranges::max(parts, {}, &AsyncIo::Transfer::position).position / page));
    }
    const sys::Nanoseconds start = sys::now();
    const int under_way = speed_.begin_transfer();
    io.run(file_, writes, parts);
    speed_.end_transfer(under_way, 0, 0);
    record_transfer(totals, sys::now() - start);
  }
  for (const AsyncIo::Transfer& part : parts) {
    const auto slot = static_cast<Slot>(part.position / page);
    if (part.is_done) {
      (writes ? totals.spill_written_bytes : totals.spill_read_bytes) +=
          static_cast<std::int64_t>(part.size);
    } else {
      EBBTIDE_TRY(writes ? write(slot, part.position % page, part.bytes, part.size)
                         : read(slot, part.position % page, part.bytes, part.size));
    }
  }
  return {};
}

// The program can close our descriptors by a raw system call that we do not see. Then the number
// may be the user's file, or our slots another process's. Checksums protect the reads from that.
Status SpillFile::check_ownership() {
  return file_.is(identity_) && account_.is_valid() ? Status{} : Status{Failure::kLedger, EBADF};
}

// Writes that extend a file take turns and fragment it, so it is allocated ahead. It grows by
// 32 MiB, so that ext4 keeps each slot aligned on the disk.
Status SpillFile::allocate_through(Slot slot) {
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
    result = file_.allocate(position(first), position(end - first));
    if (result == 0 || result == -EOPNOTSUPP || result == -EINTR) {
      raise_to(allocated, end);
      return {};
    }
  }
  return status_of(result, Failure::kSpillWrite);
}

template <class Call>
long SpillFile::transfer(std::size_t size, Call call) {
  const sys::Nanoseconds start = sys::now();
  const int under_way = speed_.begin_transfer();
  bool direct = direct_;
  long error = 0;
  for (std::size_t done = 0; done < size && error == 0;) {
    const long moved = call(done);
    if (moved > 0) {
      done += moved;
    } else if (moved == -EINVAL && direct) {
      // Some file systems take the flag and refuse the calls.
      file_.set_flags(0);
      direct_ = direct = false;
    } else if (moved != -EINTR) {
      error = moved == 0 ? -EIO : moved;
    }
  }
  const sys::Nanoseconds duration = sys::now() - start;
  speed_.end_transfer(under_way, error == 0 ? size : 0, duration);
  if (error == 0) record_transfer(account_.ledger().totals(), duration);
  return error;
}

long SpillFile::leave_page_cache(std::int64_t at, std::size_t size, bool written) {
  if (bypasses_cache() || account_.ledger().settings().spills_to_page_cache) return 0;
  const long synced = written ? file_.flush() : 0;
  file_.advise(at, size, POSIX_FADV_DONTNEED);
  return synced;
}

}  // namespace ebbtide
