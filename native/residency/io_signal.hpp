// How the engine's parts call for an I/O thread. The residency lock guards it.
#pragma once

#include "platform/sync.hpp"

namespace ebbtide {

class IoSignal {
 public:
  void wake_one() {
    was_raised_.store(true, std::memory_order_relaxed);
    work_.notify_one();
  }
  void wake_all() { work_.notify_all(); }
  void wait(Mutex& lock) { work_.wait(lock); }

  // Needs no lock. An owner can put off starting its I/O threads until this is true.
  bool was_raised() const { return was_raised_.load(std::memory_order_relaxed); }
  // In the child of a fork.
  void forget_threads() {
    work_.forget_waiters();
    was_raised_ = false;
  }

 private:
  Condition work_;
  std::atomic<bool> was_raised_{false};
};

}  // namespace ebbtide
