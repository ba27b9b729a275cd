// Makes pages accessible. Faults and pins both end in make_accessible().
//
// Invariant: a frame is filled only while it is out of the program's reach.
//
// Every call needs the residency lock, and may release it.
#pragma once

#include "residency/reclaimer.hpp"
#include "residency/stall_meter.hpp"
#include "residency/subpage_loader.hpp"

namespace ebbtide {

class Loader {
 public:
  Loader(Pages& pages, Policy& policy, Frames& frames, Storage& storage, ForkShares& shares,
         SubpageLoader& subpages, Reclaimer& reclaimer, Account& account)
      : pages_(pages),
        policy_(policy),
        frames_(frames),
        storage_(storage),
        shares_(shares),
        subpages_(subpages),
        reclaimer_(reclaimer),
        stalls_(policy, account) {}

  static bool is_accessible(const Page& page, Access access);
  Status make_accessible(Page& page, Access access);
  // Takes an absent or split page to parked, in the given frame or else in one that it obtains.
  Status fill(Page& page, std::optional<Frame> frame);

  StallMeter& stalls() { return stalls_; }

 private:
  Status take_one_step(Page& page, Access access);
  Status attach(Page& page, Access access);
  bool lend_zeros(Page& page);
  Status copy_on_write(Page& page);
  Status attach_private_copy(Page& page);

  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  Storage& storage_;
  ForkShares& shares_;
  SubpageLoader& subpages_;
  Reclaimer& reclaimer_;
  StallMeter stalls_;
};

}  // namespace ebbtide
