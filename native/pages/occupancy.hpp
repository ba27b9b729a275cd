// Which pages hold live blocks. This is all that allocating and freeing tell the residency engine,
// and it takes no lock of the engine's and makes no system call.
//
// There is one writer at a time, the holder of the pool lock. The engine reads at any time. A page
// can be allocated again right after a reader saw it free. So a reader may act on "free" only while
// the page is out of the program's reach, where a new owner cannot have written to it.
#pragma once

#include <atomic>
#include <bit>

#include "platform/mapped_array.hpp"

namespace ebbtide {

using PageIndex = std::uint32_t;

struct PageUse {
  std::uint32_t live_bytes : 31;
  std::uint32_t ends_block : 1;  // a long block ends here, so read-ahead stops
  // Counts how often the page has become free. A copy from an earlier generation is never read.
  std::uint32_t generation;

  bool is_free() const { return live_bytes == 0; }
};

class Occupancy {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  void occupy(Range block);
  void release(Range block);

  PageUse use(PageIndex page) const { return uses_[page].load(std::memory_order_acquire); }
  // No page from here up has ever been occupied, or next to one that was.
  PageIndex pages_ever() const { return pages_ever_.load(std::memory_order_acquire); }

  // Visits each page that has become free since the last call. It may be in use again.
  template <class Visit>
  void collect_frees(Visit visit) {
    if (!any_freed_.load(std::memory_order_relaxed) || !any_freed_.exchange(false)) return;
    for (PageIndex first = 0; first < pages_ever(); first += 64) {
      if (freed_[first / 64].load(std::memory_order_relaxed) == 0) continue;
      for (std::uint64_t bits = freed_[first / 64].exchange(0); bits != 0; bits &= bits - 1) {
        visit(first + static_cast<PageIndex>(std::countr_zero(bits)));
      }
    }
  }
  // Makes the next call visit this page again, since the reader could not act on it now.
  void report_free_again(PageIndex page) { report_frees(page, std::uint64_t{1} << (page % 64)); }

 private:
  void report_frees(PageIndex any_in_word, std::uint64_t frees);

  Address base_ = 0;
  int shift_ = 0;
  MappedArray<std::atomic<PageUse>> uses_;
  MappedArray<std::atomic<std::uint64_t>> freed_;
  std::atomic<PageIndex> pages_ever_{0};
  std::atomic<bool> any_freed_{false};
};

}  // namespace ebbtide
