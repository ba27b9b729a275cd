// A thread that runs tasks in order: a host stream, or the moves of an accelerator's stream.
// Its lock is innermost.
#pragma once

#include <deque>
#include <functional>

#include "backend/host/host_driver.hpp"
#include "platform/thread.hpp"

namespace ebbtide::c_api {

class TaskThread {
 public:
  TaskThread() : thread_(start_thread(run, this)) {}
  TaskThread(const TaskThread&) = delete;
  TaskThread& operator=(const TaskThread&) = delete;
  // Finishes the queued tasks first.
  ~TaskThread() {
    add(nullptr);
    if (thread_) pthread_join(*thread_, nullptr);
  }

  static bool is_current() { return is_task_thread_; }
  bool has_started() const { return thread_.has_value(); }
  HostQueue& progress() { return progress_; }

  void add(std::function<void()> task) {
    const Locked locked(lock_);
    if (task) progress_.add_task();
    tasks_.push_back(std::move(task));
    added_.notify_one();
  }

 private:
  static void* run(void* argument) {
    is_task_thread_ = true;
    auto& self = *static_cast<TaskThread*>(argument);
    while (const std::function<void()> task = self.take()) {
      task();
      self.progress_.finish_task();
    }
    return nullptr;
  }

  std::function<void()> take() {
    const Locked locked(lock_);
    while (tasks_.empty()) added_.wait(lock_);
    std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    return task;
  }

  static inline thread_local bool is_task_thread_ = false;
  HostQueue progress_;
  Mutex lock_;
  Condition added_;
  std::deque<std::function<void()>> tasks_;
  std::optional<pthread_t> thread_;  // last, since it uses the others at once
};

}  // namespace ebbtide::c_api
