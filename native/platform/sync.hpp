// Futex locks. Unlike pthread's they may be used in a signal handler and reset after a fork.
#pragma once

#include <atomic>
#include <cstdint>
#include <mutex>

#include "platform/system.hpp"

namespace ebbtide {

using FutexWord = std::atomic<std::uint32_t>;
enum class FutexScope : std::uint8_t { kProcess, kJob };

// Sleeps while `word` holds `seen`. May return early.
void futex_wait(FutexWord& word, std::uint32_t seen, sys::Nanoseconds timeout,
                FutexScope scope = FutexScope::kProcess);
void futex_wake(FutexWord& word, int threads, FutexScope scope = FutexScope::kProcess);

class Mutex {
 public:
  void lock() {
    if (!try_lock()) lock_contended();
  }
  bool try_lock() {
    std::uint32_t expected = kFree;
    return word_.compare_exchange_strong(expected, kHeld, std::memory_order_acquire);
  }
  void unlock() {
    if (word_.exchange(kFree, std::memory_order_release) == kAwaited) futex_wake(word_, 1);
  }

 private:
  static constexpr std::uint32_t kFree = 0, kHeld = 1, kAwaited = 2;
  void lock_contended();

  FutexWord word_{kFree};
};

using Locked = std::lock_guard<Mutex>;

// Releases a held mutex for a scope.
class Unlocked {
 public:
  explicit Unlocked(Mutex& mutex) : mutex_(mutex) { mutex_.unlock(); }
  Unlocked(const Unlocked&) = delete;
  Unlocked& operator=(const Unlocked&) = delete;
  ~Unlocked() { mutex_.lock(); }

 private:
  Mutex& mutex_;
};

// Every call needs the mutex held. Notifying nobody makes no system call.
class Condition {
 public:
  void wait(Mutex& mutex, sys::Nanoseconds timeout = sys::kForever);
  void notify_one() { notify(1); }
  void notify_all() { notify(INT32_MAX); }
  void forget_waiters() { waiters_ = 0; }

 private:
  void notify(int threads);

  FutexWord sequence_{0};
  std::uint32_t waiters_ = 0;
};

// Blocks every signal for a scope, so that no handler can re-enter a held lock.
class SignalsBlocked {
 public:
  SignalsBlocked();
  SignalsBlocked(const SignalsBlocked&) = delete;
  SignalsBlocked& operator=(const SignalsBlocked&) = delete;
  ~SignalsBlocked();

 private:
  std::uint64_t saved_ = 0;
};

}  // namespace ebbtide
