// Tells a thread that uses little of each page from one that works through its pages.
#pragma once

#include <algorithm>

#include "platform/system.hpp"

namespace ebbtide {

// What this machine takes, in processor time, as measured while the job pages.
struct PageCosts {
  sys::Nanoseconds scan;  // to read every byte of a page
  sys::Nanoseconds move;  // to move a frame, which stands for the kernel's share of a fault

  // A thread that faults more often than this cannot have used much of any page. The time between
  // its faults includes the delivery of the signal, and refilling the caches afterwards.
  sys::Nanoseconds glance() const { return scan / 6 + move; }
};

// How fast one thread faults, by its processor time. All zero bytes is a calm thread.
class FaultRate {
 public:
  void begin_fault(sys::Nanoseconds now, PageCosts costs) {
    const sys::Nanoseconds glance = costs.glance();
    const std::int64_t gap =
        glance <= 0 ? kCalm : std::min(now - resumed_, kCalmGlances * glance) * kGlance / glance;
    haste_ += (kCalm - gap - haste_) / 32;
  }
  void end_fault(sys::Nanoseconds now) { resumed_ = now; }
  bool is_sparse() const { return kCalm - haste_ < kGlance; }

 private:
  // Gaps are counted in fractions of a glance. Capping them lets one long pause be forgotten.
  static constexpr std::int64_t kGlance = 1 << 14, kCalmGlances = 13;
  static constexpr std::int64_t kCalm = kCalmGlances * kGlance;

  sys::Nanoseconds resumed_ = 0;
  std::int64_t haste_ = 0;  // how far its mean gap between faults is below kCalm
};

}  // namespace ebbtide
