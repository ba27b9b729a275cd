// Tells a thread that uses a few bytes of each page from one that works through its pages.
#pragma once

#include <algorithm>

#include "platform/system.hpp"

namespace ebbtide {

// What this machine takes, in processor time, as measured while the job pages.
struct PageCosts {
  sys::Nanoseconds scan;  // to read every byte of a page
  sys::Nanoseconds move;  // to move a frame, which stands for the kernel's share of a fault

  // A thread with a shorter gap between its faults cannot have used much of any page. The gap
  // includes the delivery of the signal, and refilling the caches afterwards.
  sys::Nanoseconds sparse_gap() const { return scan / 6 + move; }
};

// The moving average of the processor time between one thread's faults. All zero bytes is a thread
// that seldom faults.
class FaultRate {
 public:
  void begin_fault(sys::Nanoseconds now, PageCosts costs) {
    const sys::Nanoseconds unit = costs.sparse_gap();
    const std::int64_t gap =
        unit <= 0 ? kLongest : std::min(now - resumed_, kLongestInUnits * unit) * kUnit / unit;
    below_longest_ += (kLongest - gap - below_longest_) / 32;
  }
  void end_fault(sys::Nanoseconds now) { resumed_ = now; }
  bool is_sparse() const { return kLongest - below_longest_ < kUnit; }

 private:
  // Gaps are fixed-point multiples of the sparse gap. The cap keeps one long pause from dominating.
  static constexpr std::int64_t kUnit = 1 << 14, kLongestInUnits = 13;
  static constexpr std::int64_t kLongest = kLongestInUnits * kUnit;

  sys::Nanoseconds resumed_ = 0;
  std::int64_t below_longest_ = 0;  // kLongest less the average gap, so that zero means slow
};

}  // namespace ebbtide
