#include "prediction/follower.hpp"

#include <algorithm>
#include <cassert>

namespace ebbtide {

bool Follower::open(Range space, std::size_t page_size) {
  assert(std::has_single_bit(page_size));
  space_ = space;
  page_size_ = page_size;
  return blocks_.grow(kBlockHistory);
}

void Follower::follow(const Plan& plan) {
  // If the clock has not moved, the new plan starts as far into the tick as the old one had got.
  const bool same_tick = !plan_.empty() && ticks_seen_ == ticks();
  const std::uint64_t progress =
      same_tick ? first_expected_ - std::min(first_expected_, tick_start_) : 0;
  plan_ = plan;
  ticks_seen_ = first_expected_ = seen_end_ = 0;
  trust_ = plan.empty() ? 0 : std::max(trust_, kTrusted);
  if (advance_to_now()) first_expected_ = seen_end_ = std::min(tick_start_ + progress, tick_end_);
}

bool Follower::touched(Address address, bool affects_trust) {
  if (!advance_to_now()) return false;
  if (is_declared()) return true;
  const bool predicted = match(round_down(address, page_size_));
  if (affects_trust) trust_ += ((predicted ? kFullTrust : 0) - trust_) / 32;
  return predicted;
}

Follower::Cursor Follower::cursor_at(std::uint64_t number) const {
  assert(!plan_.empty());
  const std::uint64_t period = number / plan_.uses.size();
  return {number, number % plan_.uses.size(), plan_.first_tick + period * plan_.first_uses.size()};
}

// Moves the window to the present tick. Returns false if no plan covers that tick.
bool Follower::advance_to_now() {
  const std::uint64_t now = ticks();
  if (plan_.empty() || now <= plan_.first_tick) return false;
  if (std::exchange(ticks_seen_, now) != now) {
    tick_start_ = first_use_of(now - 1);
    tick_end_ = std::max(first_use_of(now), tick_start_);
    first_expected_ = seen_end_ = tick_start_;
  }
  return true;
}

std::uint64_t Follower::first_use_of(std::uint64_t tick) const {
  const std::uint64_t since = tick - plan_.first_tick;
  const std::size_t period = plan_.first_uses.size();
  return since / period * plan_.uses.size() +
         std::min<std::size_t>(plan_.first_uses[since % period], plan_.uses.size());
}

std::optional<std::uint64_t> Follower::find(Address page, std::uint64_t from,
                                            std::uint64_t to) const {
  for (Cursor cursor = cursor_at(from); cursor.number < to; advance(cursor)) {
    if (round_down(range_at(cursor).start, page_size_) == page &&
        plan_.uses[cursor.index].is_free == 0 &&
        (cursor.number < first_expected_ || !is_done(cursor.number))) {
      return cursor.number;
    }
  }
  return std::nullopt;
}

// Looks for a planned use of the page near the window, and moves the window on if there is one.
bool Follower::match(Address page) {
  const std::uint64_t window_end = std::min(seen_end_ + kReorderWindow, tick_end_);
  std::optional<std::uint64_t> found = find(page, first_expected_, window_end);
  if (!found) {
    // A touch is seen only if its page is inaccessible, and those pages differ a little from period
    // to period. So a use just outside the window counts as predicted too.
    if (find(page, seen_end_ - std::min(seen_end_, kReorderWindow / 2), first_expected_) ||
        find(page, window_end, window_end + 16)) {
      return true;
    }
    // Searching the whole tick is expensive, so it is done less often the longer it fails.
    ++misses_in_a_row_;
    if (misses_in_a_row_ < 4 || !std::has_single_bit(misses_in_a_row_)) return false;
    found = find(page, window_end, tick_end_);
    if (!found) found = find(page, tick_start_, first_expected_);
    if (!found) return false;
    first_expected_ = seen_end_ = *found;
  }
  misses_in_a_row_ = 0;
  mark_done(*found);
  return true;
}

void Follower::mark_done(std::uint64_t number) {
  for (; seen_end_ <= number; ++seen_end_) done_[seen_end_ % done_.size()] = false;
  done_[number % done_.size()] = true;
  first_expected_ = std::max(first_expected_, seen_end_ - std::min(seen_end_, kReorderWindow));
  while (first_expected_ < seen_end_ && is_done(first_expected_)) ++first_expected_;
}

}  // namespace ebbtide
