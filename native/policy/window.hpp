// How many pages stay open. A touch of any other page faults, and so is seen, at about 10 us each.
//
// Streams need only a few. Two things widen the window. One operator's results are the next one's
// inputs, and seeing those touches teaches nothing. And a loop may keep coming back to much of the
// memory, as a matrix product does.
#pragma once

#include <algorithm>

#include "pages/page.hpp"

namespace ebbtide {

class Window {
 public:
  std::size_t size() const { return std::max(for_loops_, for_results_); }

  // `distance` is the count of touches since this page's last, and `tick` the allocation clock.
  void touch(Page& page, std::size_t distance, std::uint64_t tick, std::size_t frames,
             bool is_sparse) {
    follow_results(page, distance, frames);
    follow_loops(page, distance, static_cast<std::uint8_t>(tick), frames, is_sparse);
  }

 private:
  static constexpr std::size_t kNarrowest = 8;
  // A wider one saves few faults more, and hides whole periods from the planner.
  static constexpr std::size_t kWidestForResults = 48;
  // A wider one is more likely several passes over an array, which the planner should see.
  static constexpr std::size_t kWidestLoop = 160;

  // Open pages are the last to be evicted, so each page that had to go takes one from the window.
  void follow_results(const Page& page, std::size_t distance, std::size_t frames) {
    const std::size_t widest = std::min(frames / 4, kWidestForResults);
    const bool was_evicted = page.state == State::kParked ||
                             (page.state == State::kAbsent && page.home.needs_transfer());
    if (page.state == State::kHidden && distance <= 2 * widest) {
      for_results_ += 2;
    } else if (was_evicted && for_results_ != 0) {
      --for_results_;
    }
    for_results_ = std::min(for_results_, widest);
  }

  // Wider by one page for each repeated return within a tick; narrower for any other touch.
  void follow_loops(Page& page, std::size_t distance, std::uint8_t tick, std::size_t frames,
                    bool is_sparse) {
    const bool was_closed = page.state == State::kHidden;
    const bool is_return =
        was_closed && page.tick == tick && distance <= std::min(frames - frames / 4, kWidestLoop);
    page.tick = tick;
    page.returns = is_return ? std::min(page.returns + 1, 2) : 0;
    if (page.returns == 2 || (was_closed && is_sparse)) {
      for_loops_ = std::min(for_loops_ + 1, std::max(frames, kNarrowest));
    } else if (for_loops_ > kNarrowest) {
      --for_loops_;
    }
  }

  std::size_t for_loops_ = kNarrowest;
  std::size_t for_results_ = 0;
};

}  // namespace ebbtide
