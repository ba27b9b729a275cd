// Serves a touch of a split page, or finds that the whole page is needed.
//
// Every call needs the residency lock, and may release it.
#pragma once

#include "residency/loader.hpp"

namespace ebbtide {

class SubpageFaults {
 public:
  enum class Outcome : std::uint8_t {
    kLoaded,
    kWasResident,  // it is not in transit, and may be reopened with the access that was asked for
    kNeedsWholePage,
  };

  SubpageFaults(Pages& pages, Policy& policy, DiskTier& disk, Subpages& subpages, SubpageRoom& room,
                SubpageLoader& loader, Reclaimer& reclaimer, IoSignal& io, StallMeter& stalls)
      : pages_(pages),
        policy_(policy),
        disk_(disk),
        subpages_(subpages),
        room_(room),
        loader_(loader),
        reclaimer_(reclaimer),
        io_(io),
        stalls_(stalls) {}

  Status serve(Page& page, Address address, Access access, Stride& stride, Outcome& outcome);
  // Zeroes any part of a split page that is not busy. It is not done if the whole page is needed.
  Status zero(Page& page, Range part, bool& is_done);

 private:
  bool wait_for_subpage(Page& page, Address address, Access access);

  Pages& pages_;
  Policy& policy_;
  DiskTier& disk_;
  Subpages& subpages_;
  SubpageRoom& room_;
  SubpageLoader& loader_;
  Reclaimer& reclaimer_;
  IoSignal& io_;
  StallMeter& stalls_;
};

}  // namespace ebbtide
