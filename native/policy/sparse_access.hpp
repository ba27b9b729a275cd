// Decides which pages would do better as subpages, by trying.
//
// A touch does not show how much of its page is used, but a split does. So some of the pages that
// keep being read are split. Each scattered miss in a split page has saved reading the whole, and
// makes splits more frequent. Each split page that is read through makes them rarer, and must be
// read twice as often before it is split again.
#pragma once

#include <algorithm>

#include "pages/page.hpp"

namespace ebbtide {

class SparseAccess {
 public:
  // For a touch of evicted contents. One is `suspect` if nothing foresaw it, or its thread does
  // little between faults.
  void record_page_read(Page& page, Address address, bool is_suspect) {
    constexpr int kSuspectBias = 3;
    PageHistory& history = page.history;
    history.reads = std::min(history.reads + (is_suspect ? 2 : 1), 2 << kMaxWrongSplits);
    const int rarity = std::max(doubt_ / kMissesPerStep - (is_suspect ? kSuspectBias : 0), 0);
    history.should_split =
        history.reads >= 2 << history.wrong_splits && ++candidates_ % (1U << rarity) == 0;
    was_last_read_whole_ = true;
    last_read_.store(address, std::memory_order_relaxed);
  }
  void record_subpage_read(Address address, bool continues_run) {
    if (!continues_run) doubt_ = std::max(doubt_ - 1, 0);
    was_last_read_whole_ = false;
    last_read_.store(address, std::memory_order_relaxed);
  }
  void record_wrong_split(Page& page) {
    doubt_ = std::min(doubt_ + kMissesPerStep, kMaxRarity * kMissesPerStep);
    page.history.wrong_splits = std::min(page.history.wrong_splits + 1, kMaxWrongSplits);
    page.history.is_read_through = true;
    forget_evidence(page);
  }
  static void forget_evidence(Page& page) {
    page.history.reads = 0;
    page.history.should_split = false;
  }

  bool was_last_read_whole() const { return was_last_read_whole_; }
  // Needs no lock. The last touch that needed the disk, or 0 if none has since the last call.
  Address take_last_read() { return last_read_.exchange(0, std::memory_order_relaxed); }

 private:
  // One candidate in 2 to the power of the rarity is split.
  static constexpr int kFirstRarity = 5, kMaxRarity = 8;
  static constexpr int kMissesPerStep = 4;
  static constexpr int kMaxWrongSplits = 5;

  int doubt_ = kFirstRarity * kMissesPerStep;
  std::uint32_t candidates_ = 0;
  bool was_last_read_whole_ = false;
  std::atomic<Address> last_read_{0};
};

}  // namespace ebbtide
