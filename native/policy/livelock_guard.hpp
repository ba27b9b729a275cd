// The guard against livelock. One instruction can need four pages at once, and many threads could
// evict each other's for ever. So one thread at a time is favoured: its last four pages stay.
#pragma once

#include <algorithm>
#include <array>

#include "pages/occupancy.hpp"

namespace ebbtide {

class LivelockGuard {
 public:
  // The favour passes on only when its holder has got further, or has stopped faulting, for a
  // whole `turn`.
  void begin_fault(const void* thread, PageIndex page, sys::Nanoseconds now,
                   sys::Nanoseconds turn) {
    const bool lapsed = !faulting_ && now - last_fault_ > turn;
    const bool has_had_turn = count_ > kPages && now - since_ > turn;
    if (thread != holder_ && (holder_ == nullptr || lapsed || has_had_turn)) {
      holder_ = thread;
      since_ = now;
      count_ = 0;
    }
    if (thread != holder_) return;
    faulting_ = true;
    if (!covers(page)) pages_[count_++ % kPages] = page;
  }

  void end_fault(const void* thread, sys::Nanoseconds now) {
    if (thread != holder_) return;
    faulting_ = false;
    last_fault_ = now;
  }

  bool covers(PageIndex page) const {
    const auto* end = pages_.begin() + std::min(count_, kPages);
    return std::find(pages_.begin(), end, page) != end;
  }

 private:
  static constexpr std::size_t kPages = 4;

  const void* holder_ = nullptr;
  std::array<PageIndex, kPages> pages_{};
  std::size_t count_ = 0;
  bool faulting_ = false;
  sys::Nanoseconds since_ = 0;
  sys::Nanoseconds last_fault_ = 0;
};

}  // namespace ebbtide
