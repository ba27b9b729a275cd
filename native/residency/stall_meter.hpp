// Adds up the time in which at least one of the program's threads waits for paging.
#pragma once

#include "policy/policy.hpp"

namespace ebbtide {

// The residency lock guards it.
class StallMeter {
 public:
  // The calling thread is stalled for this scope.
  class Stall {
   public:
    explicit Stall(StallMeter& meter) : meter_(meter) {
      if (meter.threads_++ == 0) meter.since_ = sys::now();
    }
    Stall(const Stall&) = delete;
    Stall& operator=(const Stall&) = delete;
    ~Stall() {
      // Before the first eviction, threads wait only for new memory, as they would without us.
      if (--meter_.threads_ != 0 || !meter_.policy_.has_evicted()) return;
      meter_.account_.ledger().totals().stall_nanoseconds += sys::now() - meter_.since_;
    }

   private:
    StallMeter& meter_;
  };

  StallMeter(const Policy& policy, Account& account) : policy_(policy), account_(account) {}
  void forget_threads() { threads_ = 0; }

 private:
  const Policy& policy_;
  Account& account_;
  std::size_t threads_ = 0;
  sys::Nanoseconds since_ = 0;
};

}  // namespace ebbtide
