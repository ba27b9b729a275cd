#include "platform/thread.hpp"

#include <csignal>

namespace ebbtide {

std::optional<pthread_t> start_thread(void* (*body)(void*), void* argument) {
  sigset_t all, saved;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &saved);
  pthread_t thread{};
  const int error = pthread_create(&thread, nullptr, body, argument);
  pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  if (error != 0) return std::nullopt;
  return thread;
}

}  // namespace ebbtide
