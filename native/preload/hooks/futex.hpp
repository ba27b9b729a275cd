// The futex call on a word in managed memory. All of this is signal-safe.
//
// A waiter needs its word only as it goes to sleep, and a call that found none may be repeated. So
// sleepers pin nothing, unless their pages keep leaving.
#pragma once

#include <linux/futex.h>

#include <ctime>

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/memory/pins.hpp"
#include "preload/support/guarded_copy.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

class FutexCall {
 public:
  explicit FutexCall(const Words& words) : words_(words) {}

  bool waits() const { return operation() == FUTEX_WAIT || operation() == FUTEX_WAIT_BITSET; }

  // A private futex is known by its address alone, so waking one needs no page.
  bool needs_pages() const {
    if (wakes()) return !is_private() && is_managed(word());
    return is_managed(word()) || is_managed(timeout()) || (!waits() && is_managed(second_word()));
  }

  // `call` takes the words, and returns as the kernel does.
  template <class Call>
  long make(const Call& call) const {
    Words words = words_;
    timespec copy{};
    if (waits() && is_managed(timeout())) {
      if (!guarded_copy(&copy, timeout(), sizeof copy)) return -EFAULT;
      words[3] = sys::word(&copy);
    }
    constexpr int kAttempts = 8;
    for (int attempt = 0; (waits() || wakes()) && attempt < kAttempts; ++attempt) {
      if (!bring_word()) return -EFAULT;
      if (const long result = call(words); result != -EFAULT) return result;
    }
    Pins pins(word(), sizeof(FutexWord));
    pins.add(bytes_at(words[3]), sizeof(timespec));
    pins.add(second_word(), sizeof(FutexWord));
    return call(words);
  }

 private:
  const void* word() const { return bytes_at(words_[0]); }
  const void* timeout() const { return bytes_at(words_[3]); }
  const void* second_word() const { return bytes_at(words_[4]); }
  int operation() const { return static_cast<int>(words_[1]) & FUTEX_CMD_MASK; }
  bool is_private() const { return (words_[1] & FUTEX_PRIVATE_FLAG) != 0; }
  bool wakes() const { return operation() == FUTEX_WAKE || operation() == FUTEX_WAKE_BITSET; }

  bool bring_word() const {
    if (!is_managed(word())) return true;
    if (!guarded_load<char>(words_[0])) return false;
    // A shared word in a file's page has another key than its private copy, so the copy is made
    // first.
    if (!is_private() && !engine().residency.is_writable(managed_part(word(), sizeof(FutexWord)))) {
      const Pins briefly(word(), sizeof(FutexWord));
    }
    return true;
  }

  Words words_;
};

}  // namespace ebbtide::preload
