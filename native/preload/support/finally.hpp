// Runs an action at the end of a scope around a call that may block. The preload is built without
// exceptions, so pthread_cancel() and longjmp() would skip a destructor. Both do run libc's own
// list of clean-ups.
#pragma once

#include <pthread.h>

namespace ebbtide::preload {

extern "C" {
void push_cleanup(_pthread_cleanup_buffer*, void (*)(void*),
                  void*) __asm__("_pthread_cleanup_push");
void pop_cleanup(_pthread_cleanup_buffer*, int run) __asm__("_pthread_cleanup_pop");
}

template <class Action>
class Finally {
 public:
  explicit Finally(Action action) : action_(action) {
    push_cleanup(&entry_, [](void* own) { (*static_cast<Action*>(own))(); }, &action_);
  }
  Finally(const Finally&) = delete;
  Finally& operator=(const Finally&) = delete;
  ~Finally() { pop_cleanup(&entry_, 1); }

 private:
  Action action_;
  _pthread_cleanup_buffer entry_{};
};

}  // namespace ebbtide::preload
