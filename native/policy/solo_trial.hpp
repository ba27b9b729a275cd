// Finds out, by trying, whether threads that thrash in subpages would each fit in memory alone.
//
// Once several threads have turned the memory over a few times together, they take turns. A thread
// that fits soon stops loading, and after a while the next has its turn. One that goes on loading
// ends the trial, and the longer that took, the later the next one begins. So does one that loads
// little, since the thrashing is then over.
#pragma once

#include <algorithm>
#include <cstdint>
#include <utility>

#include "platform/system.hpp"

namespace ebbtide {

class SoloTrial {
 public:
  struct Moment {
    sys::Nanoseconds time;
    std::uint32_t loads;       // of subpages, so far; it wraps around
    sys::Nanoseconds stalled;  // so far, the time in which some thread has waited
  };

  // It changes with each trial, and is 0 between them.
  std::uint32_t number() const { return is_on_ ? trials_ : 0; }

  // `capacity` is how many subpages fit in memory.
  void record_miss(const void* thread, Moment now, std::size_t capacity) {
    constexpr std::size_t kTurnoversBefore = 3, kTurnoversAlone = 2, kMissesPerSwitch = 8;
    const std::size_t loads = now.loads - began_.loads;
    if (is_on_) {
      if (loads > kTurnoversAlone * capacity) end(now);
      return;
    }
    ++misses_;
    if (std::exchange(last_thread_, thread) != thread) ++switches_;
    if (loads <= kTurnoversBefore * capacity) return;
    const bool is_thrashing = 2 * (now.stalled - began_.stalled) >= now.time - began_.time;
    is_on_ = is_thrashing && switches_ * kMissesPerSwitch >= misses_ && now.time >= not_before_;
    capacity_ = capacity;
    trials_ += is_on_ ? 1 : 0;
    time_per_load_ = (now.time - began_.time) / static_cast<sys::Nanoseconds>(loads);
    misses_ = switches_ = 0;
    began_ = looked_ = now;
  }

  void pass_turn(Moment now) {
    is_on_ = now.loads - began_.loads >= capacity_ / 8;
    began_ = looked_ = now;
  }
  // A thread that has loaded its memory may use it for a quarter of the time that that took.
  sys::Nanoseconds next_look() const {
    return looked_.time + std::max(10 * sys::kMillisecond, (looked_.time - began_.time) / 4);
  }
  // A turn lasts while subpages are loaded at an eighth of the rate before the trial, or more. So
  // the limit on its loads limits its time too.
  bool is_turn_over(Moment now) {
    if (now.time < next_look()) return false;
    const Moment earlier = std::exchange(looked_, now);
    return 8 * time_per_load_ * (now.loads - earlier.loads) < now.time - earlier.time;
  }

 private:
  void end(Moment now) {
    constexpr int kFirstPatience = 8, kMaxDoublings = 3;
    not_before_ = now.time + (now.time - began_.time) * (kFirstPatience << failures_);
    failures_ = std::min(failures_ + 1, kMaxDoublings);
    is_on_ = false;
    began_ = now;
  }

  bool is_on_ = false;
  std::uint32_t trials_ = 0;
  int failures_ = 0;
  std::size_t capacity_ = 0;
  Moment began_{};   // the turn, or between trials the count of switches
  Moment looked_{};  // when the turn was last judged
  sys::Nanoseconds time_per_load_ = 0;
  sys::Nanoseconds not_before_ = 0;
  const void* last_thread_ = nullptr;
  std::size_t misses_ = 0;
  std::size_t switches_ = 0;
};

}  // namespace ebbtide
