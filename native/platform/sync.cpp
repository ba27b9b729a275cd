#include "platform/sync.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>

#include <csignal>
#include <ctime>

#include "platform/signals.hpp"

namespace ebbtide {
namespace {

int operation(int base, FutexScope scope) {
  return scope == FutexScope::kProcess ? base | FUTEX_PRIVATE_FLAG : base;
}

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#else
  __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
}

}  // namespace

void futex_wait(FutexWord& word, std::uint32_t seen, sys::Nanoseconds timeout, FutexScope scope) {
  const timespec time{timeout / sys::kSecond, timeout % sys::kSecond};
  sys::call(SYS_futex, &word, operation(FUTEX_WAIT, scope), seen, timeout < 0 ? nullptr : &time);
}

void futex_wake(FutexWord& word, int threads, FutexScope scope) {
  sys::call(SYS_futex, &word, operation(FUTEX_WAKE, scope), threads);
}

void Mutex::lock_contended() {
  constexpr int kSpins = 200;  // about as long as a page move, the usual holder
  for (int spin = 0; spin < kSpins; ++spin) {
    if (word_.load(std::memory_order_relaxed) == kFree && try_lock()) return;
    relax();
  }
  while (word_.exchange(kAwaited, std::memory_order_acquire) != kFree) {
    futex_wait(word_, kAwaited, sys::kForever);
  }
}

void Condition::wait(Mutex& mutex, sys::Nanoseconds timeout) {
  const std::uint32_t seen = sequence_.load(std::memory_order_relaxed);
  ++waiters_;
  {
    const Unlocked unlocked(mutex);
    futex_wait(sequence_, seen, timeout);
  }
  --waiters_;
}

void Condition::notify(int threads) {
  if (waiters_ == 0) return;
  sequence_.fetch_add(1, std::memory_order_relaxed);
  futex_wake(sequence_, threads);
}

SignalsBlocked::SignalsBlocked() {
  // glibc's setuid() waits until every thread has handled that signal, which touches nothing of
  // ours.
  saved_ = sys::block_signals(~mask_of(kSetuidSignal));
}

SignalsBlocked::~SignalsBlocked() {
  sys::call(SYS_rt_sigprocmask, SIG_SETMASK, &saved_, nullptr, sizeof saved_);
}

}  // namespace ebbtide
