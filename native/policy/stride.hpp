// Notices a thread whose misses lie a fixed distance apart, as they do in a walk down a column.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "base/units.hpp"

namespace ebbtide {

// One for each thread. All zero bytes is a thread with no stride.
class Stride {
 public:
  void record_miss(Address address) {
    const auto distance = static_cast<std::int64_t>(address - last_);
    if (distance == 0) return;
    last_ = address;
    // The steps that were read ahead, or were in memory anyway, make no miss.
    const std::int64_t steps = step_ != 0 && distance % step_ == 0 ? distance / step_ : 0;
    if (steps >= 1 && steps <= depth_ + kMaxSkipped) {
      depth_ = std::clamp(4 * depth_, 2, kMaxDepth);
    } else {
      step_ = distance;
      depth_ = 0;
    }
  }

  std::size_t length() const { return std::abs(step_); }
  // How many steps are worth reading ahead.
  int depth() const { return depth_; }
  bool is_certain() const { return depth_ >= kMaxDepth / 4; }
  Address ahead(int steps) const { return last_ + steps * step_; }

 private:
  static constexpr int kMaxDepth = 128, kMaxSkipped = 16;

  Address last_ = 0;
  std::int64_t step_ = 0;
  int depth_ = 0;
};

}  // namespace ebbtide
