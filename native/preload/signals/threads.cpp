#include "preload/signals/threads.hpp"

#include <pthread.h>

#include <climits>
#include <utility>

#include "platform/signals.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/engine/arena.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/signals/stacks.hpp"

namespace ebbtide::preload {
namespace {

pthread_key_t end_key;

// libc ends a thread by locking its arena, without passing our hooks. So this asks to be called
// again until the last round of destructors, and then blocks the program's signals for the rest of
// the thread.
void end_thread(void* key) {
  static thread_local constinit int rounds = 0;
  if (++rounds < PTHREAD_DESTRUCTOR_ITERATIONS) {
    pthread_setspecific(end_key, key);
    return;
  }
  stop_growth_timer();
  if (has_joined()) sys::block_signals(kDeferrable);
  if (const SignalStack* stack = SignalStack::ensure()) stack->trim();
}

}  // namespace

void register_thread() {
  static thread_local constinit bool is_registered = false;
  if (std::exchange(is_registered, true)) return;
  SignalStack::ensure();
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  static bool has_key;
  pthread_once(&once, [] { has_key = pthread_key_create(&end_key, end_thread) == 0; });
  if (has_key) pthread_setspecific(end_key, &end_key);
  start_growth_timer();
}

}  // namespace ebbtide::preload
