// The work that no touch waits for: giving frames up, reading ahead and writing behind. The owner
// of the engine supplies the threads. Without any, the touches do all the work themselves.
//
// Every call needs the residency lock.
#pragma once

#include "residency/read_ahead.hpp"

namespace ebbtide {

class IoThreads {
 public:
  IoThreads(Pages& pages, Reclaimer& reclaimer, ReadAhead& read_ahead, IoSignal& signal,
            Account& account)
      : pages_(pages),
        reclaimer_(reclaimer),
        read_ahead_(read_ahead),
        signal_(signal),
        account_(account) {}

  void run_until_stopped() {
    for (sys::Nanoseconds counted = 0; !is_stopping_;) {
      if (take_one_step()) {
        const sys::Nanoseconds used = sys::thread_time();
        account_.ledger().totals().engine_nanoseconds += used - std::exchange(counted, used);
      } else {
        signal_.wait(pages_.lock());
      }
    }
  }
  void run_until_idle() {
    while (take_one_step()) {
    }
  }
  void stop() {
    is_stopping_ = true;
    signal_.wake_all();
  }

 private:
  // After a failure the threads only pause. The touch that needs the work done will meet the same
  // failure, and report it.
  bool take_one_step() {
    if (pages_.is_forking() || (paused_until_ != 0 && sys::now() < paused_until_)) return false;
    bool progress = false;
    Status status = reclaimer_.shed(progress);
    if (status.ok() && !progress) status = read_ahead_.read_next(progress);
    if (status.ok() && !progress) status = reclaimer_.write_behind(progress);
    paused_until_ = status.ok() ? 0 : sys::now() + response_time(account_.ledger().totals());
    return progress;
  }

  Pages& pages_;
  Reclaimer& reclaimer_;
  ReadAhead& read_ahead_;
  IoSignal& signal_;
  Account& account_;
  sys::Nanoseconds paused_until_ = 0;
  bool is_stopping_ = false;
};

}  // namespace ebbtide
