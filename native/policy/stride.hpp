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
    const bool is_on_stride = is_few_steps(distance);
    last_ = address;
    if (is_on_stride) {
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

  // Whether a touch of a whole page is a step of the walk, and so uses little of the page.
  bool leads_to(Address address) const {
    return depth_ != 0 && is_few_steps(static_cast<std::int64_t>(address - last_));
  }

 private:
  // The steps that were read ahead, or were in memory anyway, make no miss.
  bool is_few_steps(std::int64_t distance) const {
    const std::int64_t steps = step_ != 0 && distance % step_ == 0 ? distance / step_ : 0;
    return steps >= 1 && steps <= depth_ + kMaxSkipped;
  }

  static constexpr int kMaxDepth = 128, kMaxSkipped = 16;

  Address last_ = 0;
  std::int64_t step_ = 0;
  int depth_ = 0;
};

}  // namespace ebbtide
