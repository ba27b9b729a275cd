#include "residency/thread_gate.hpp"

namespace ebbtide {

void ThreadGate::enter(RecentFaults& thread, const Page& page) {
  record_fault(thread, page);
  if (closed_until_ == 0) return;
  const sys::Nanoseconds now = sys::now();
  if (first_ == nullptr && now > closed_until_) {
    closed_until_ = 0;
    turns_ = {};
    return;
  }
  Turn* turn = turn_of(thread);
  // Any fault can end a turn, since any fault keeps it from going idle.
  if (turn != nullptr && first_ != nullptr && now - turn->since > response_time(ledger_.totals())) {
    *std::exchange(turn, nullptr) = {};
    first_->is_next.notify_one();
  }
  if (turn == nullptr && page.state() == State::kAbsent) {
    turn = &wait_for_turn();
    *turn = {.thread = &thread, .since = sys::now(), .last_fault = 0, .is_faulting = true};
  }
  if (turn != nullptr) turn->is_faulting = true;
}

void ThreadGate::leave(const RecentFaults& thread) {
  if (Turn* turn = closed_until_ == 0 ? nullptr : turn_of(thread)) {
    turn->is_faulting = false;
    turn->last_fault = sys::now();
  }
}

void ThreadGate::forget_threads() {
  closed_until_ = 0;
  turns_ = {};
  first_ = last_ = nullptr;
}

// The gate closes when one read in eight, or more, is of a page that its thread has just had.
void ThreadGate::record_fault(RecentFaults& thread, const Page& page) {
  constexpr int kLostPage = 8, kThrashing = 8 * kLostPage;
  const bool is_recent = std::ranges::count(thread.pages, pages_.index(page)) != 0;
  if (!is_recent) thread.pages[thread.count++ % thread.pages.size()] = pages_.index(page);
  if (page.state() != State::kAbsent || !page.backing.needs_transfer() ||
      !pages_.has_valid_backing(page)) {
    return;
  }
  lost_pages_ = std::clamp(lost_pages_ + (is_recent ? kLostPage : -1), 0, kThrashing);
  if (lost_pages_ == kThrashing) closed_until_ = sys::now() + patience(ledger_.totals());
}

// A thread needs room for a few streams, and for what is read ahead of them.
std::span<ThreadGate::Turn> ThreadGate::turns() {
  constexpr std::size_t kFramesPerThread = 24;
  return std::span(turns_).first(
      std::clamp<std::size_t>(frames_.evictable() / kFramesPerThread, 1, turns_.size()));
}

// This looks at all turns, since their number may have fallen while the thread was faulting.
ThreadGate::Turn* ThreadGate::turn_of(const RecentFaults& thread) {
  const auto found = std::ranges::find(turns_, &thread, &Turn::thread);
  return found == turns_.end() ? nullptr : &*found;
}

ThreadGate::Turn* ThreadGate::free_turn(sys::Nanoseconds now) {
  const sys::Nanoseconds limit = idle_limit();
  for (Turn& turn : turns()) {
    if (!turn.is_faulting && now - turn.last_fault >= limit) return &turn;
  }
  return nullptr;
}

// Only the first in line looks for a turn, and it wakes the next when it has one.
ThreadGate::Turn& ThreadGate::wait_for_turn() {
  if (Turn* turn = first_ == nullptr ? free_turn(sys::now()) : nullptr) return *turn;
  Waiter self;
  (first_ == nullptr ? first_ : last_->behind) = &self;
  last_ = &self;
  while (first_ != &self) self.is_next.wait(pages_.lock());
  Turn* turn = nullptr;
  while ((turn = free_turn(sys::now())) == nullptr) {
    self.is_next.wait(pages_.lock(), idle_limit() / 4);
  }
  first_ = self.behind;
  if (first_ == nullptr) {
    last_ = nullptr;
  } else {
    first_->is_next.notify_one();
  }
  closed_until_ = sys::now() + patience(ledger_.totals());
  return *turn;
}

// Long enough for each thread with a turn to work through its pages on one busy processor.
sys::Nanoseconds ThreadGate::idle_limit() {
  const auto threads = static_cast<sys::Nanoseconds>(turns().size());
  return std::clamp(32 * threads * disk_.scan_time(), sys::kMillisecond, kLongestRound);
}

}  // namespace ebbtide
