// When the threads' working sets do not fit together, each evicts the others' pages before they are
// used. The gate then lets only a few threads read pages, and the rest wait their turn in order.
//
// Invariant: no thread waits for one that is not running. A thread that has stopped faulting loses
// its turn within moments, whether it has finished or is waiting for a lock that a waiter holds.
//
// Every call needs the residency lock. Only enter() releases it.
#pragma once

#include "residency/frames.hpp"
#include "storage/disk_tier.hpp"

namespace ebbtide {

// The last pages that one thread has faulted on. It starts as all zeros.
struct RecentFaults {
  std::array<PageIndex, 4> pages;
  std::size_t count;
};

class ThreadGate {
 public:
  ThreadGate(Pages& pages, const Frames& frames, const DiskTier& disk, const Ledger& ledger)
      : pages_(pages), frames_(frames), disk_(disk), ledger_(ledger) {}

  // These bracket each fault.
  void enter(RecentFaults& thread, const Page& page);
  void leave(const RecentFaults& thread);
  // In the child of a fork.
  void forget_threads();

 private:
  struct Turn {
    const RecentFaults* thread;
    sys::Nanoseconds since;
    sys::Nanoseconds last_fault;
    bool is_faulting;
  };
  struct Waiter {
    Condition is_next;
    Waiter* behind = nullptr;
  };

  void record_fault(RecentFaults& thread, const Page& page);
  std::span<Turn> turns();
  Turn* turn_of(const RecentFaults& thread);
  Turn* free_turn(sys::Nanoseconds now);
  Turn& wait_for_turn();
  sys::Nanoseconds idle_limit();

  Pages& pages_;
  const Frames& frames_;
  const DiskTier& disk_;
  const Ledger& ledger_;
  int lost_pages_ = 0;  // a score of the reads of pages that their threads were still using
  sys::Nanoseconds closed_until_ = 0;  // 0 while all threads may pass
  std::array<Turn, 256> turns_{};
  Waiter* first_ = nullptr;
  Waiter* last_ = nullptr;
};

}  // namespace ebbtide
