#include "residency/tiers.hpp"

#include <algorithm>

#include "platform/checksum.hpp"

namespace ebbtide {

Status Tiers::open(Range cache) {
  const std::size_t page = backend_.page_size();
  entries_ = cache.size / page;
  if (!bounce_.grow(std::min(page, 1 * kMiB)) || !free_cache_.grow(entries_)) {
    return {Failure::kMapping, ENOMEM};
  }
  for (std::size_t entry = entries_; entry-- > 0;) {
    free_cache_[free_entries_++] = cache.start + entry * page;
  }
  return account_.ledger().settings().spill_path[0] == 0 ? Status{} : store_.open();
}

Status Tiers::reserve(Backing& home) {
  if (free_entries_ != 0) {
    home.kind = Backing::Kind::kCache;
    home.place = free_cache_[--free_entries_];
    home.bytes = backend_.page_size();
    return {};
  }
  const std::optional<Slot> slot = account_.ledger().claim_slot(account_.index());
  if (!slot) return {Failure::kSpillLimit};
  home.kind = Backing::Kind::kDisk;
  home.place = *slot;
  return {};
}

void Tiers::release(Backing& home) {
  if (home.kind == Backing::Kind::kCache) free_cache_[free_entries_++] = home.place;
  if (home.kind == Backing::Kind::kDisk && account_.is_valid()) {
    account_.ledger().release_slot(account_.index(), home.place);
  }
  home = {};
}

Status Tiers::save(Frame frame, Backing& home, bool frozen) {
  if (home.kind == Backing::Kind::kDisk) return save_to_disk(frame, home, frozen);
  return backend_.copy_out(frame, 0, bytes_at(home.place), home.bytes);
}

Status Tiers::load(Frame frame, const Backing& home) {
  EBBTIDE_TRY(backend_.prepare(frame, home.kind == Backing::Kind::kZeros));
  if (home.kind == Backing::Kind::kNone || home.kind == Backing::Kind::kZeros) return {};
  if (home.kind == Backing::Kind::kDisk) return load_from_disk(frame, home);
  return backend_.copy_in(frame, 0, bytes_at(home.place), home.bytes);
}

Status Tiers::save_piece(const Backing& home, std::size_t offset, std::span<const std::byte> piece,
                         std::uint32_t& sum) {
  sum = checksum(piece.data(), piece.size(), offset);
  return store_.write(home.place, offset, piece.data(), piece.size());
}

Status Tiers::load_piece(const Backing& home, std::size_t offset, std::span<std::byte> piece,
                         std::uint32_t sum) {
  EBBTIDE_TRY(store_.read(home.place, offset, piece.data(), piece.size()));
  return checksum(piece.data(), piece.size(), offset) == sum ? Status{}
                                                             : Status{Failure::kChecksum};
}

Status Tiers::save_to_disk(Frame frame, Backing& home, bool frozen) {
  const std::size_t page = backend_.page_size();
  if (const std::byte* view = frozen ? nullptr : backend_.host_view(frame)) {
    home.checksum = scan_time_.time([&] { return checksum(view, page); });
    return store_.write(home.place, 0, view, page);
  }
  const Locked locked(bounce_lock_);
  home.checksum = 0;
  for (std::size_t offset = 0; offset < page; offset += bounce_.size()) {
    EBBTIDE_TRY(backend_.copy_out(frame, offset, bounce_.data(), bounce_.size()));
    home.checksum += checksum(bounce_.data(), bounce_.size(), offset);
    EBBTIDE_TRY(store_.write(home.place, offset, bounce_.data(), bounce_.size()));
  }
  return {};
}

Status Tiers::load_from_disk(Frame frame, const Backing& home) {
  const std::size_t page = backend_.page_size();
  std::uint32_t sum = 0;
  if (std::byte* view = backend_.host_view(frame)) {
    EBBTIDE_TRY(store_.read(home.place, 0, view, page));
    sum = scan_time_.time([&] { return checksum(view, page); });
  } else {
    const Locked locked(bounce_lock_);
    for (std::size_t offset = 0; offset < page; offset += bounce_.size()) {
      EBBTIDE_TRY(store_.read(home.place, offset, bounce_.data(), bounce_.size()));
      sum += checksum(bounce_.data(), bounce_.size(), offset);
      EBBTIDE_TRY(backend_.copy_in(frame, offset, bounce_.data(), bounce_.size()));
    }
  }
  return sum == home.checksum ? Status{} : Status{Failure::kChecksum};
}

}  // namespace ebbtide
