// How long the job's processes wait for one another. Each time follows from how often a process
// looks at the ledger, and from how long the job's own disk has lately taken.
#pragma once

#include <algorithm>

#include "ledger/layout.hpp"

namespace ebbtide {

// Keeps the longest recent transfer. An older one fades over a few dozen others.
inline void record_transfer(JobTotals& totals, sys::Nanoseconds duration) {
  const sys::Nanoseconds slowest = totals.slowest_transfer.load(std::memory_order_relaxed);
  totals.slowest_transfer.store(std::max(duration, slowest - slowest / 16),
                                std::memory_order_relaxed);
}

// The time that a process needs to notice a request, write one page out and read another in.
inline sys::Nanoseconds response_time(const JobTotals& totals) {
  return kLongestRound + 2 * totals.slowest_transfer.load(std::memory_order_relaxed);
}

// A process that shows no sign of life for this long is not waited for.
inline sys::Nanoseconds patience(const JobTotals& totals) { return 20 * response_time(totals); }

// Bounds a wait for memory by its progress, not by its length, so that a slow disk only makes it
// longer. Every wait ends, since the amount can fall only so far.
class ProgressWatch {
 public:
  // False once `amount` has not reached a new low for longer than `allowed`.
  bool is_falling(std::int64_t amount, sys::Nanoseconds now, sys::Nanoseconds allowed) {
    if (amount < lowest_) {
      lowest_ = amount;
      fell_at_ = now;
    }
    return now - fell_at_ <= allowed;
  }

 private:
  std::int64_t lowest_ = INT64_MAX;
  sys::Nanoseconds fell_at_ = 0;
};

}  // namespace ebbtide
