// Moves the contents of whole pages between frames and their backing.
//
// Invariants: a clean page has a backing. Each reserved place in a tier belongs to one page.
//
// Every call needs the residency lock. Those that transfer release it meanwhile.
#pragma once

#include "pages/pages.hpp"
#include "storage/disk_tier.hpp"
#include "storage/host_cache.hpp"
#include "storage/scattered_memory.hpp"

namespace ebbtide {

class Storage {
 public:
  Storage(Pages& pages, Backend& backend, Account& account)
      : pages_(pages),
        backend_(backend),
        account_(account),
        cache_(backend),
        disk_(backend, account) {}
  Status open(Range host_cache);
  const char* check();

  // Fills the frame for a busy, absent page, which becomes parked in it.
  Status load(Page& page, Frame frame);
  // Fills the frame with what a busy page shows now, which is a loan or a fork-shared frame.
  Status copy_visible_contents(const Page& page, Frame frame);
  // Zeroes part of an absent page of host memory without reading it. False if the page is not in a
  // slot, or the range is not aligned.
  [[nodiscard]] bool zero_in_slot(Page& page, Range range);
  // Makes a parked, dirty page clean. The page leaves its queue, even if this fails.
  Status save(Page& page);

  // Leaves the page with no backing.
  void release(Backing& backing);
  // Makes the frame the only copy. Releasing the old one at once keeps the spill file small.
  void mark_dirty_and_release(Page& page);

  DiskTier& disk() { return disk_; }
  std::size_t cached_bytes() const { return cache_.used_bytes(); }

 private:
  // Null for a backing that is in no tier.
  Tier* tier_of(const Backing& backing);
  std::size_t part_size() const { return pages_.page_size() / Backing{}.zeroed_parts.size(); }
  Status fill(Frame frame, Backing source);
  Status try_to_save(Page& page);
  Status save_to_caller(Frame frame, const Backing& backing);
  bool drop_a_resident_copy();

  Pages& pages_;
  Backend& backend_;
  Account& account_;
  HostCache cache_;
  DiskTier disk_;
};

}  // namespace ebbtide
