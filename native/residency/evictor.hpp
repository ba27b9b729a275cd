// Takes frames away from pages, whatever state those are in. Its callers choose the pages.
//
// Invariant: no live contents are lost, even if a call fails.
//
// Every call needs the residency lock. Only evict() releases it.
#pragma once

#include "residency/fork_shares.hpp"
#include "residency/splitter.hpp"

namespace ebbtide {

class Evictor {
 public:
  Evictor(const ResidencyConfig& config, Pages& pages, Policy& policy, Frames& frames,
          Storage& storage, ForkShares& shares, Subpages& subpages, SubpageRoom& room,
          Splitter& splitter)
      : config_(config),
        pages_(pages),
        policy_(policy),
        frames_(frames),
        storage_(storage),
        shares_(shares),
        subpages_(subpages),
        room_(room),
        splitter_(splitter) {}

  // Parks the page and saves it if it is dirty. Its frame is then ready or idle, or pays for the
  // compressed store. The page has a frame and is not busy. If a thread has just pinned it, that
  // thread brings it back.
  Status evict(Page& page, bool may_split = true);
  // How many frames evict() is making ready at this moment.
  std::size_t saving() const { return saving_; }
  // Forgets the contents of a page that is not busy. It becomes absent, with no backing.
  Status discard(Page& page);

  // Releases the backing of the pages that have been freed, and makes their frames spare.
  void collect_frees();
  // An idle frame, or a free page's.
  std::optional<Frame> take_spare_frame();
  // Makes sure that the page is not both in memory and on the disk, if that needs no transfer.
  void drop_duplicate(Page& page);

 private:
  void reclaim_freed(Page& page);
  void forget_parked(Page& page);

  const ResidencyConfig& config_;
  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  Storage& storage_;
  ForkShares& shares_;
  Subpages& subpages_;
  SubpageRoom& room_;
  Splitter& splitter_;
  std::size_t saving_ = 0;
};

}  // namespace ebbtide
