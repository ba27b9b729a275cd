// How many pages stay open. A touch of any other page faults, and so is seen, at about 10 us each.
//
// Streams need only a few. A loop that keeps coming back to more, as a matrix product does, widens
// the window by one page a return, and every other touch narrows it again.
#pragma once

#include <algorithm>

#include "residency/page.hpp"

namespace ebbtide {

class Window {
 public:
  std::size_t size() const { return size_; }

  // `distance` is the count of touches since this page's last, and `tick` the allocation clock.
  void touch(Page& page, std::size_t distance, std::uint64_t tick, std::size_t frames,
             bool hurried) {
    const bool was_closed = page.state == State::kHidden;
    const bool is_return = was_closed && page.tick == static_cast<std::uint8_t>(tick) &&
                           distance <= std::min(frames - frames / 4, kWidestLoop);
    page.tick = static_cast<std::uint8_t>(tick);
    page.returns = is_return ? std::min(page.returns + 1, 2) : 0;
    if (page.returns == 2 || (was_closed && hurried)) {
      size_ = std::min(size_ + 1, std::max(frames, kNarrowest));
    } else if (size_ > kNarrowest) {
      --size_;
    }
  }

 private:
  static constexpr std::size_t kNarrowest = 8;
  // A wider one is more likely several passes over an array, which the planner should see.
  static constexpr std::size_t kWidestLoop = 160;

  std::size_t size_ = kNarrowest;
};

// How fast one thread faults, by its processor time. All zero bytes is a calm thread.
class Pace {
 public:
  void begin_fault(sys::Nanoseconds now) {
    haste_ += (kCalm - std::min(now - resumed_, kCalm) - haste_) / 32;
  }
  void end_fault(sys::Nanoseconds now) { resumed_ = now; }
  // Whether it moves on far too soon to have used much of any page.
  bool is_hurried() const { return kCalm - haste_ < kGlance; }

 private:
  static constexpr sys::Nanoseconds kCalm = 400'000, kGlance = 30'000;

  sys::Nanoseconds resumed_ = 0;
  sys::Nanoseconds haste_ = 0;  // how far its mean time between faults is below kCalm
};

}  // namespace ebbtide
