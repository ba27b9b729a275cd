// A running estimate of a duration's median, for what is measured where the job runs.
#pragma once

#include <atomic>

#include "platform/system.hpp"

namespace ebbtide {

// Each sample moves the estimate by a sixteenth, so a preempted one does little harm. Any thread
// may add samples without a lock; a race loses one.
class RunningMedian {
 public:
  void add(sys::Nanoseconds sample) {
    const sys::Nanoseconds old = value();
    const sys::Nanoseconds step = old / 16 + 1;
    const sys::Nanoseconds moved = sample > old ? old + step : old - step;
    value_.store(old == 0 ? sample : moved, std::memory_order_relaxed);
  }
  // Runs `work`, and adds the processor time that it took.
  template <class Work>
  auto time(Work work) {
    const sys::Nanoseconds start = sys::thread_time();
    const auto result = work();
    add(sys::thread_time() - start);
    return result;
  }
  // Zero until there is a sample.
  sys::Nanoseconds value() const { return value_.load(std::memory_order_relaxed); }

 private:
  std::atomic<sys::Nanoseconds> value_{0};
};

}  // namespace ebbtide
