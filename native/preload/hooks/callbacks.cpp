// SIGEV_THREAD callbacks, whose threads libc starts without passing our hooks.
#include <array>
#include <csignal>
#include <ctime>
#include <utility>

#include "platform/signals.hpp"
#include "preload/signals/threads.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

// libc runs callbacks on threads of its own, and a timer's with every signal blocked. A callback
// has no argument to spare, so each distinct function gets an entry point of its own.
using Callback = void (*)(sigval);
constexpr std::size_t kMaxCallbacks = 64;
std::array<std::atomic<Callback>, kMaxCallbacks> callbacks;

template <std::size_t kIndex>
void enter_callback(sigval value) {
  sys::unblock_signals(kReservedSignals);
  register_thread();
  callbacks[kIndex].load()(value);
}

// Null if all are taken.
Callback entry_for(Callback callback) {
  static constexpr auto kEntries = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&enter_callback<kIndex>...};
  }(std::make_index_sequence<kMaxCallbacks>{});
  for (std::size_t index = 0; index < kMaxCallbacks; ++index) {
    Callback found = nullptr;
    if (callbacks[index].compare_exchange_strong(found, callback) || found == callback) {
      return kEntries[index];
    }
  }
  return nullptr;
}

// Calls `request` with a copy of the event that names our entry point.
template <class Request>
int with_own_callback(const sigevent* event, int refusal, Request request) {
  if (event == nullptr || !expects_job()) return request(event);
  sigevent copy = *event;
  if (copy.sigev_notify == SIGEV_THREAD) {
    copy.sigev_notify_function = entry_for(event->sigev_notify_function);
    if (copy.sigev_notify_function == nullptr) {
      static std::atomic<bool> said;
      say_once(said,
               "refused a SIGEV_THREAD callback: a process may have 64 different ones for its "
               "timers and message queues.");
      return fail(refusal);
    }
  }
  return request(&copy);
}

}  // namespace

HOOK(int, timer_create, (clockid_t clock, const sigevent* event, timer_t* timer)) {
  return with_own_callback(
      event, EAGAIN, [&](const sigevent* own) { return NEXT(timer_create)(clock, own, timer); });
}
HOOK(int, mq_notify, (int queue, const sigevent* event)) {
  return with_own_callback(event, ENOMEM,
                           [&](const sigevent* own) { return NEXT(mq_notify)(queue, own); });
}

}  // namespace ebbtide::preload
