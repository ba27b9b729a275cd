#include "platform/thread.hpp"

#include <csignal>

#include "platform/signals.hpp"

namespace ebbtide {

std::optional<pthread_t> start_thread(void* (*body)(void*), void* argument) {
  // The preload's hook of pthread_sigmask() unblocks faults, so the real mask is put back last.
  const KernelMask real_mask = sys::block_signals(0);
  sigset_t all, saved;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &saved);
  pthread_t thread{};
  const int error = pthread_create(&thread, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  sys::set_signal_mask(real_mask);
  if (error != 0) return std::nullopt;
  return thread;
}

}  // namespace ebbtide
