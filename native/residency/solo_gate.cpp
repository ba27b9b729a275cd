#include "residency/solo_gate.hpp"

namespace ebbtide {

void SoloGate::enter(SoloMisses& thread) {
  // A thread with this few misses is not what crowds the others, and may have a deadline to keep.
  constexpr std::uint32_t kFreeMisses = 256;
  // A memory that holds few subpages is turned over by chance.
  constexpr std::size_t kLeastCapacity = 4096;
  const bool was_on = trial_.number() != 0;
  trial_.record_miss(&thread, now(), std::max(room_.capacity(), kLeastCapacity));
  if (trial_.number() == 0) {
    if (was_on) has_moved_.notify_all();
    soloist_ = nullptr;
    return;
  }
  if (soloist_ == nullptr) soloist_ = &thread;
  if (thread.trial != trial_.number()) thread = {trial_.number(), 0};
  if (soloist_ != &thread && ++thread.count > kFreeMisses) wait_for_turn(thread);
}

// Only the first in line watches the turn.
void SoloGate::wait_for_turn(const SoloMisses& thread) {
  const StallMeter::Stall stall(stalls_);
  for (const std::uint64_t ticket = tickets_++; ticket != served_;) has_moved_.wait(pages_.lock());
  while (trial_.number() == thread.trial && !trial_.is_turn_over(now())) {
    has_moved_.wait(pages_.lock(), std::max(trial_.next_look() - sys::now(), sys::kMillisecond));
  }
  if (trial_.number() == thread.trial) {
    soloist_ = &thread;
    trial_.pass_turn(now());
  }
  ++served_;
  has_moved_.notify_all();
}

void SoloGate::forget_threads() {
  trial_ = {};
  soloist_ = nullptr;
  tickets_ = served_ = 0;
  has_moved_.forget_waiters();
}

}  // namespace ebbtide
