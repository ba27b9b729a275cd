// Adds up how long the program's threads wait for paging: each thread's own time, and the time in
// which at least one waits.
#pragma once

#include "policy/policy.hpp"

namespace ebbtide {

// The residency lock guards it.
class StallMeter {
 public:
  // The calling thread is stalled for this scope.
  class Stall {
   public:
    explicit Stall(StallMeter& meter) : meter_(meter) { meter.change_threads(1); }
    Stall(const Stall&) = delete;
    Stall& operator=(const Stall&) = delete;
    ~Stall() { meter_.change_threads(-1); }

   private:
    StallMeter& meter_;
  };

  StallMeter(const Policy& policy, Account& account) : policy_(policy), account_(account) {}
  sys::Nanoseconds stalled() const { return stalled_; }
  void forget_threads() { threads_ = 0; }

 private:
  void change_threads(int by) {
    const sys::Nanoseconds now = sys::now();
    // Before the first eviction, threads wait only for new memory, as they would without us.
    if (threads_ != 0 && policy_.has_evicted()) {
      JobTotals& totals = account_.ledger().totals();
      stalled_ += now - since_;
      totals.stall_nanoseconds += now - since_;
      totals.waiting_nanoseconds += threads_ * (now - since_);
    }
    threads_ += by;
    since_ = now;
  }

  const Policy& policy_;
  Account& account_;
  std::int64_t threads_ = 0;
  sys::Nanoseconds since_ = 0;
  sys::Nanoseconds stalled_ = 0;  // this process's part of the job's total
};

}  // namespace ebbtide
