// How much longer work takes than its processor time, because other threads want the processors.
#pragma once

#include <algorithm>
#include <atomic>

#include "platform/system.hpp"

namespace ebbtide {

// Any thread may call, without a lock. A race loses one sample.
class Contention {
 public:
  // Runs `work`, which must not wait for anything but a processor.
  template <class Work>
  void time(Work work) {
    const sys::Nanoseconds start = sys::now(), processor_start = sys::thread_time();
    work();
    const sys::Nanoseconds spent = sys::thread_time() - processor_start;
    add(spent, sys::now() - start);
  }
  // Lets the factor fall back to 1 while no work is timed.
  void fade() { add(kMemory / 256, kMemory / 256); }
  double factor() const { return std::max(elapsed_ / kMemory, 1.0); }

 private:
  // The factor is the time that this much of the latest work has taken.
  static constexpr sys::Nanoseconds kMemory = 50 * sys::kMillisecond;

  void add(sys::Nanoseconds spent, sys::Nanoseconds elapsed) {
    const double kept = 1 - static_cast<double>(std::min(spent, kMemory)) / kMemory;
    elapsed_ = kept * elapsed_ + static_cast<double>(elapsed);
  }

  std::atomic<double> elapsed_{kMemory};
};

}  // namespace ebbtide
