// One instruction can need four pages at once, and many threads could evict each other's pages for
// ever. So one thread at a time is protected: the last four pages that it faulted on stay.
#pragma once

#include <algorithm>
#include <array>

#include "pages/occupancy.hpp"

namespace ebbtide {

class LivelockGuard {
 public:
  // Protection passes to another thread once a whole `turn` has gone by, in which the protected
  // thread has either stopped faulting or moved on to a fifth page.
  void begin_fault(const void* thread, PageIndex page, sys::Nanoseconds now,
                   sys::Nanoseconds turn) {
    const bool has_stopped = !is_faulting_ && now - last_fault_ > turn;
    const bool has_moved_on = count_ > kPages && now - since_ > turn;
    if (thread != thread_ && (thread_ == nullptr || has_stopped || has_moved_on)) {
      thread_ = thread;
      since_ = now;
      count_ = 0;
    }
    if (thread != thread_) return;
    is_faulting_ = true;
    if (!protects(page)) pages_[count_++ % kPages] = page;
  }

  void end_fault(const void* thread, sys::Nanoseconds now) {
    if (thread != thread_) return;
    is_faulting_ = false;
    last_fault_ = now;
  }

  bool protects(PageIndex page) const {
    const auto* end = pages_.begin() + std::min(count_, kPages);
    return std::find(pages_.begin(), end, page) != end;
  }

 private:
  static constexpr std::size_t kPages = 4;

  const void* thread_ = nullptr;
  std::array<PageIndex, kPages> pages_{};
  std::size_t count_ = 0;  // of the pages that the thread has faulted on
  bool is_faulting_ = false;
  sys::Nanoseconds since_ = 0;
  sys::Nanoseconds last_fault_ = 0;
};

}  // namespace ebbtide
