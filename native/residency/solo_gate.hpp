// Lets one thread at a time load subpages, for as long as a SoloTrial wants that.
//
// Invariant: a waiter depends only on the clock and on the count of loads, and never on the thread
// whose turn it is. That one may wait for anything, or end.
//
// Every call needs the residency lock. Only enter() releases it.
#pragma once

#include "policy/solo_trial.hpp"
#include "residency/stall_meter.hpp"
#include "residency/subpage_room.hpp"

namespace ebbtide {

// One thread's misses in the present trial. It starts as all zeros.
struct SoloMisses {
  std::uint32_t trial;
  std::uint32_t count;
};

class SoloGate {
 public:
  SoloGate(Pages& pages, const Subpages& subpages, const SubpageRoom& room, StallMeter& stalls)
      : pages_(pages), subpages_(subpages), room_(room), stalls_(stalls) {}

  // For a fault on a split page.
  void enter(SoloMisses& thread);
  // In the child of a fork.
  void forget_threads();

 private:
  SoloTrial::Moment now() const { return {sys::now(), subpages_.clock(), stalls_.stalled()}; }
  void wait_for_turn(const SoloMisses& thread);

  Pages& pages_;
  const Subpages& subpages_;
  const SubpageRoom& room_;
  StallMeter& stalls_;
  SoloTrial trial_;
  const SoloMisses* soloist_ = nullptr;
  std::uint64_t tickets_ = 0;
  std::uint64_t served_ = 0;
  Condition has_moved_;
};

}  // namespace ebbtide
