// The engine's advisers. They order the queues and answer questions, but never move memory, wait
// or read the clock. The residency lock guards them.
//
// While everything fits, every page stays open and the program runs without faults. The engine
// starts *watching* touches when it first needs a victim.
#pragma once

#include "policy/replacement.hpp"
#include "policy/run_length.hpp"
#include "policy/sparse_access.hpp"
#include "policy/store_rent.hpp"
#include "policy/store_share.hpp"
#include "prediction/prediction.hpp"

namespace ebbtide {

class Policy {
 public:
  explicit Policy(Pages& pages) : pages_(pages) {}

  // For each touch that opens or pins a page, before the page is made accessible. Returns whether
  // a trusted plan foresaw it.
  bool record_touch(Page& page, Address address, Access access, std::size_t frames, bool is_sparse);
  std::uint64_t touches() const { return touches_; }

  // The process has needed a victim.
  void record_pressure(sys::Nanoseconds now);
  void forget_old_pressure(sys::Nanoseconds now);
  bool is_under_pressure() const { return is_under_pressure_; }
  bool is_watching() const { return is_under_pressure_ || prediction.is_tracing(); }

  // Until a live page has been evicted there is nothing to read ahead, and no stall to report.
  void record_eviction() { has_evicted_ = true; }
  bool has_evicted() const { return has_evicted_; }

  bool protects(const Page& page) const { return livelock_guard.protects(pages_.index(page)); }

 private:
  Pages& pages_;
  std::uint64_t touches_ = 0;
  sys::Nanoseconds last_pressure_ = 0;
  bool is_under_pressure_ = false;
  bool has_evicted_ = false;

 public:
  Prediction prediction;
  LivelockGuard livelock_guard;
  Replacement replacement{pages_, prediction.follower(), livelock_guard};
  SparseAccess sparse_access;
  RunLength run_length;
  StoreShare store_share;
  StoreRent store_rent;
};

}  // namespace ebbtide
