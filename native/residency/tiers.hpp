// The places below a frame: a bounded host cache, the spill file, and the caller's own memory.
// A page goes to the cache while that has room, and otherwise straight to disk: a cache that
// pushed out its oldest entry would miss every page of a cyclic scan.
#pragma once

#include "backend/backend.hpp"
#include "pages/page.hpp"
#include "platform/mapped_array.hpp"
#include "platform/median.hpp"
#include "storage/spill_file.hpp"

namespace ebbtide {

class Tiers {
 public:
  Tiers(Backend& backend, Account& account)
      : backend_(backend), account_(account), store_(account) {}
  // `cache` is host memory that outlives this, and may be empty.
  Status open(Range cache);

  // Under the residency lock.
  Status reserve(Backing& home);
  void release(Backing& home);
  std::size_t cached_bytes() const { return (entries_ - free_entries_) * backend_.page_size(); }

  // Outside it, for a parked frame. The disk must not see a `frozen` frame: direct I/O would break
  // its sharing, and double its memory.
  Status save(Frame frame, Backing& home, bool frozen);
  Status load(Frame frame, const Backing& home);
  // The same for a part of a page on disk, whose `sum` is kept apart.
  Status save_piece(const Backing& home, std::size_t offset, std::span<const std::byte> piece,
                    std::uint32_t& sum);
  Status load_piece(const Backing& home, std::size_t offset, std::span<std::byte> piece,
                    std::uint32_t sum);

  SpillStore& store() { return store_; }
  // The processor time that one pass over a page takes, as checksums show it.
  sys::Nanoseconds scan_time() const { return scan_time_.value(); }

 private:
  Status save_to_disk(Frame frame, Backing& home, bool frozen);
  Status load_from_disk(Frame frame, const Backing& home);

  Backend& backend_;
  Account& account_;
  SpillStore store_;
  MappedArray<Address> free_cache_;
  std::size_t entries_ = 0;
  std::size_t free_entries_ = 0;
  Mutex bounce_lock_;  // innermost; held across I/O, and only for a busy page
  MappedArray<std::byte> bounce_;
  RunningMedian scan_time_;
};

}  // namespace ebbtide
