// How many pages stay open. A touch of any other page faults, and so is seen, at about 10 us each.
//
// A stream needs only a few open pages. Two patterns widen the window. One operator's results are
// the next one's inputs, and seeing those touches teaches nothing. And a loop may keep coming back
// to much of the memory, as a matrix product does.
#pragma once

#include <algorithm>

#include "pages/page.hpp"

namespace ebbtide {

class Window {
 public:
  std::size_t size() const { return std::max(size_for_loops_, size_for_quick_reuse_); }

  // `distance` is the count of touches since this page's last, and `tick` the allocation clock.
  void record_touch(Page& page, std::size_t distance, std::uint64_t tick, std::size_t frames,
                    bool is_sparse) {
    adapt_to_quick_reuse(page, distance, frames);
    adapt_to_loops(page, distance, static_cast<std::uint8_t>(tick), frames, is_sparse);
  }

 private:
  static constexpr std::size_t kNarrowest = 8;
  // A wider window would save few more faults, and would hide whole periods from the planner.
  static constexpr std::size_t kWidestForQuickReuse = 48;
  // A longer loop is more likely several passes over an array, which the planner should see.
  static constexpr std::size_t kLongestLoop = 160;

  // Open pages are the last to be evicted, so each evicted page that comes back narrows the window.
  void adapt_to_quick_reuse(const Page& page, std::size_t distance, std::size_t frames) {
    const std::size_t widest = std::min(frames / 4, kWidestForQuickReuse);
    const bool was_evicted = page.state() == State::kParked || page.state() == State::kSplit ||
                             (page.state() == State::kAbsent && page.backing.needs_transfer());
    if (page.state() == State::kHidden && distance <= 2 * widest) {
      size_for_quick_reuse_ += 2;
    } else if (was_evicted && size_for_quick_reuse_ != 0) {
      --size_for_quick_reuse_;
    }
    size_for_quick_reuse_ = std::min(size_for_quick_reuse_, widest);
  }

  // A page's second return within one tick widens the window by one. Other touches narrow it.
  void adapt_to_loops(Page& page, std::size_t distance, std::uint8_t tick, std::size_t frames,
                      bool is_sparse) {
    PageHistory& history = page.history;
    const bool was_hidden = page.state() == State::kHidden;
    const bool is_return = was_hidden && history.tick == tick &&
                           distance <= std::min(frames - frames / 4, kLongestLoop);
    history.tick = tick;
    history.returns = is_return ? std::min(history.returns + 1, 2) : 0;
    if (history.returns == 2 || (was_hidden && is_sparse)) {
      size_for_loops_ = std::min(size_for_loops_ + 1, std::max(frames, kNarrowest));
    } else if (size_for_loops_ > kNarrowest) {
      --size_for_loops_;
    }
  }

  std::size_t size_for_loops_ = kNarrowest;
  std::size_t size_for_quick_reuse_ = 0;
};

}  // namespace ebbtide
