#include "storage/disk_tier.hpp"

#include <algorithm>

#include "platform/checksum.hpp"

namespace ebbtide {

Status DiskTier::open() {
  if (!bounce_.grow(std::min(backend_.page_size(), 1 * kMiB))) return {Failure::kMapping, ENOMEM};
  return account_.ledger().settings().spill_path[0] == 0 ? Status{} : file_.open();
}

bool DiskTier::reserve(Backing& backing) {
  const std::optional<Slot> slot = account_.ledger().claim_slot(account_.index());
  if (!slot) return false;
  backing = {Backing::Kind::kDisk, backing.generation, 0, 0, *slot};
  return true;
}

void DiskTier::release(const Backing& backing) {
  if (account_.is_valid()) account_.ledger().release_slot(account_.index(), backing.place);
}

Status DiskTier::save(Frame frame, bool is_fork_shared, Backing& backing) {
  const std::size_t size = backend_.page_size();
  // Direct I/O from a fork-shared frame would make the kernel copy it, and so double its memory.
  if (const std::byte* view = is_fork_shared ? nullptr : backend_.host_view(frame)) {
    backing.checksum = scan_time_.time([&] { return checksum(view, size); });
    EBBTIDE_TRY(save_encoded(view, backing));
    return backing.encoding == Encoding::kRaw ? file_.write(backing.place, 0, view, size)
                                              : Status{};
  }
  const Locked locked(bounce_lock_);
  backing.checksum = 0;
  for (std::size_t offset = 0; offset < size; offset += bounce_.size()) {
    EBBTIDE_TRY(backend_.copy_out(frame, offset, bounce_.data(), bounce_.size()));
    backing.checksum += checksum(bounce_.data(), bounce_.size(), offset);
    EBBTIDE_TRY(file_.write(backing.place, offset, bounce_.data(), bounce_.size()));
  }
  return {};
}

Status DiskTier::load(Frame frame, const Backing& backing) {
  const std::size_t size = backend_.page_size();
  std::uint32_t sum = 0;
  if (std::byte* view = backend_.host_view(frame)) {
    EBBTIDE_TRY(backing.encoding == Encoding::kRaw ? file_.read(backing.place, 0, view, size)
                                                   : load_encoded(view, backing));
    sum = scan_time_.time([&] { return checksum(view, size); });
  } else {
    const Locked locked(bounce_lock_);
    for (std::size_t offset = 0; offset < size; offset += bounce_.size()) {
      EBBTIDE_TRY(file_.read(backing.place, offset, bounce_.data(), bounce_.size()));
      sum += checksum(bounce_.data(), bounce_.size(), offset);
      EBBTIDE_TRY(backend_.copy_in(frame, offset, bounce_.data(), bounce_.size()));
    }
  }
  return sum == backing.checksum ? Status{} : Status{Failure::kChecksum};
}

// If the backing stays raw, the caller must still write the page.
Status DiskTier::save_encoded(const std::byte* view, Backing& backing) {
  if (compression() == Compression::kNever) return {};
  if (const std::optional<std::uint64_t> word = repeated_word({view, backend_.page_size()})) {
    backing.encoding = Encoding::kRepeatedWord;
    backing.repeated_word = *word;
    compressor_.count_repeated_word();
  } else {
    EBBTIDE_TRY(compressor_.save(view, backing));
  }
  if (backing.encoding != Encoding::kRaw) count_unmoved(true, backend_.page_size() - backing.bytes);
  return {};
}

Status DiskTier::load_encoded(std::byte* view, const Backing& backing) {
  if (backing.encoding == Encoding::kRepeatedWord) {
    repeat_word(backing.repeated_word, {view, backend_.page_size()});
  } else {
    EBBTIDE_TRY(compressor_.load(view, backing));
  }
  count_unmoved(false, backend_.page_size() - backing.bytes);
  return {};
}

void DiskTier::count_unmoved(bool was_written, std::size_t bytes) {
  JobTotals& totals = account_.ledger().totals();
  const auto saved = static_cast<std::int64_t>(bytes);
  (was_written ? totals.spill_written_bytes : totals.spill_read_bytes) += saved;
  totals.compression_saved_bytes += saved;
}

bool DiskTier::is_private(const Backing& backing) const {
  return backing.kind == Backing::Kind::kDisk && account_.ledger().slot_is_private(backing.place);
}

bool DiskTier::is_nearly_full() const {
  constexpr std::int64_t kSpareSlots = 32;
  const JobTotals& totals = account_.ledger().totals();
  return (totals.slots.claimed + kSpareSlots) * static_cast<std::int64_t>(backend_.page_size()) >
         totals.spill_capacity;
}

}  // namespace ebbtide
