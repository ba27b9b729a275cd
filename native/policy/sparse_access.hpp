// Decides when whole pages thrash, so that subpages would do better, and when that has ended.
#pragma once

#include <algorithm>

#include "pages/page.hpp"

namespace ebbtide {

class SparseAccess {
 public:
  static void record_touch(Page& page, bool is_sparse) {
    std::uint8_t& touches = page.history.sparse_touches;
    touches = is_sparse ? std::min(touches + 1, kTouchesToSplit) : 0;
  }
  // Both are for a touch that needed the disk.
  void record_page_read(Address address, bool is_sparse) {
    sparse_reads_ = std::clamp(sparse_reads_ + (is_sparse ? 1 : -8), 0, 2 * kReadsToSplit);
    ++page_reads_in_a_row_;
    last_read_.store(address, std::memory_order_relaxed);
  }
  void record_subpage_read(Address address) {
    page_reads_in_a_row_ = 0;
    last_read_.store(address, std::memory_order_relaxed);
  }

  bool should_split(const Page& page) const {
    return page.history.sparse_touches >= kTouchesToSplit && sparse_reads_ >= kReadsToSplit;
  }
  // How many whole pages have been read since the last subpage.
  std::size_t page_reads_in_a_row() const { return page_reads_in_a_row_; }
  // Needs no lock. The last touch that needed the disk, or 0 if none has since the last call.
  Address take_last_read() { return last_read_.exchange(0, std::memory_order_relaxed); }

 private:
  // A single quick pass, as over a few columns of a table, is cheaper in whole pages.
  static constexpr int kTouchesToSplit = 2;
  static constexpr int kReadsToSplit = 96;

  int sparse_reads_ = 0;  // a score, from which each read that is not sparse takes 8
  std::size_t page_reads_in_a_row_ = 0;
  std::atomic<Address> last_read_{0};
};

}  // namespace ebbtide
