#include "prediction/follower.hpp"

#include <algorithm>

namespace ebbtide {

bool Follower::open(Range space, std::size_t page_size) {
  space_ = space;
  page_size_ = page_size;
  return blocks_.grow(kRemembered);
}

void Follower::follow(const Plan& plan) {
  // A fresh plan for the same tick goes on from as far into it.
  const bool same_tick = !plan_.empty() && ticks_seen_ == ticks();
  const std::uint64_t progress = same_tick ? tail_ - std::min(tail_, tick_start_) : 0;
  plan_ = plan;
  ticks_seen_ = tail_ = head_ = 0;
  trust_ = plan.empty() ? 0 : std::max(trust_, kTrusted);
  if (catch_up()) tail_ = head_ = std::min(tick_start_ + progress, tick_end_);
}

bool Follower::touched(Address address, bool matters) {
  if (!catch_up()) return false;
  const bool foreseen = match(round_down(address, page_size_));
  if (matters) trust_ += ((foreseen ? kFullTrust : 0) - trust_) / 32;
  return foreseen;
}

Follower::Cursor Follower::cursor_at(std::uint64_t number) const {
  const std::uint64_t period = number / plan_.uses.size();
  return {number, number % plan_.uses.size(), plan_.first_tick + period * plan_.first_uses.size()};
}

// False if no plan covers the present tick.
bool Follower::catch_up() {
  const std::uint64_t now = ticks();
  if (plan_.empty() || now <= plan_.first_tick) return false;
  if (std::exchange(ticks_seen_, now) != now) {
    tick_start_ = first_use_of(now - 1);
    tick_end_ = std::max(first_use_of(now), tick_start_);
    tail_ = head_ = tick_start_;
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
        (cursor.number < tail_ || !is_done(cursor.number))) {
      return cursor.number;
    }
  }
  return std::nullopt;
}

bool Follower::match(Address page) {
  const std::uint64_t reach = std::min(head_ + kReach, tick_end_);
  std::optional<std::uint64_t> found = find(page, tail_, reach);
  if (!found) {
    // Which pages are open differs a little from period to period, and so which touches are seen.
    if (find(page, head_ - std::min(head_, kReach / 2), tail_) || find(page, reach, reach + 16)) {
      return true;
    }
    // Searching the whole tick is dear, so it gets rarer the longer it fails.
    ++misses_in_a_row_;
    if (misses_in_a_row_ < 4 || !std::has_single_bit(misses_in_a_row_)) return false;
    found = find(page, reach, tick_end_);
    if (!found) found = find(page, tick_start_, tail_);
    if (!found) return false;
    tail_ = head_ = *found;
  }
  misses_in_a_row_ = 0;
  mark_done(*found);
  return true;
}

void Follower::mark_done(std::uint64_t number) {
  for (; head_ <= number; ++head_) done_[head_ % done_.size()] = false;
  done_[number % done_.size()] = true;
  tail_ = std::max(tail_, head_ - std::min(head_, kReach));
  while (tail_ < head_ && is_done(tail_)) ++tail_;
}

}  // namespace ebbtide
