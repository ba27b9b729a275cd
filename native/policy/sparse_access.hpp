// Decides which pages would do better as subpages, by trying.
//
// A touch does not show how much of its page is used, but a split does. So some of the pages that
// keep being read are split. Each scattered miss in a split page has saved reading the whole, and
// makes splits more frequent. A page that fills up by long runs makes them rarer. So does each one
// that is read through, which must then be read twice as often before it is split again.
//
// The evidence counts only within an *area* of neighbouring pages. Otherwise a program's objects,
// which are always scattered, would have its dense arrays split too.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "pages/page.hpp"

namespace ebbtide {

class SparseAccess {
 public:
  struct Miss {
    std::size_t subpages;  // that it reads
    bool continues_run;
    double resident_share;  // of its page, before the miss
  };

  // For a touch of evicted contents. One is `suspect` if nothing foresaw it, or its thread does
  // little between faults.
  void record_page_read(Page& page, PageIndex index, bool is_suspect) {
    constexpr int kSuspectBias = 3;
    PageHistory& history = page.history;
    history.reads = std::min(history.reads + (is_suspect ? 2 : 1), 2 << kMaxWrongSplits);
    const int rarity = std::max(doubt(index) / kMissesPerStep - (is_suspect ? kSuspectBias : 0), 0);
    history.should_split =
        history.reads >= 2 << history.wrong_splits && ++candidates_ % (1U << rarity) == 0;
    was_last_read_whole_ = true;
  }
  void record_subpage_read(PageIndex index, Miss miss) {
    constexpr std::size_t kLongRun = 8;
    if (miss.resident_share < 1.0 / 8 && !miss.continues_run) change_doubt(index, -1);
    if (miss.resident_share > 1.0 / 4 && miss.subpages >= kLongRun) change_doubt(index, 1);
    was_last_read_whole_ = false;
  }
  void record_wrong_split(Page& page, PageIndex index) {
    page.history.wrong_splits = std::min(page.history.wrong_splits + 1, kMaxWrongSplits);
    page.history.is_read_through = true;
    change_doubt(index, kMissesPerStep);
    forget_evidence(page);
  }
  // For a split page that is joined ahead of a run, on the evidence of its neighbours.
  void record_needless_split(Page& page, PageIndex index) {
    if (page.history.should_split) change_doubt(index, kMissesPerStep);
    forget_evidence(page);
  }
  // One walk in short steps is quicker through whole pages. But the walk may be repeated, as it is
  // for each column of a table, and then its subpages could all stay in memory. So a page is joined
  // for this reason only once, and that casts no doubt on other splits.
  static bool may_join_for_fine_walk(Page& page) {
    return !std::exchange(page.history.was_joined_for_walk, true);
  }
  // For a whole page that lies on a walk through split ones.
  static void record_step(Page& page) {
    page.history.should_split = true;
    page.history.is_read_through = false;
  }
  static void forget_evidence(Page& page) {
    page.history.reads = 0;
    page.history.should_split = false;
  }

  bool was_last_read_whole() const { return was_last_read_whole_; }

 private:
  // One candidate in 2 to the power of the rarity is split.
  static constexpr int kFirstRarity = 5, kMaxRarity = 8;
  static constexpr int kMissesPerStep = 4;
  static constexpr int kMaxWrongSplits = 5;

  static constexpr int kFirstDoubt = kFirstRarity * kMissesPerStep;
  // Distant areas may share an entry, which only mixes their evidence.
  static constexpr std::size_t kPagesPerArea = 128, kAreas = 1021;

  static std::size_t area_of(PageIndex index) { return index / kPagesPerArea % kAreas; }
  int doubt(PageIndex index) const { return kFirstDoubt + added_doubt_[area_of(index)]; }
  void change_doubt(PageIndex index, int by) {
    const int changed = std::clamp(doubt(index) + by, 0, kMaxRarity * kMissesPerStep);
    added_doubt_[area_of(index)] = static_cast<std::int16_t>(changed - kFirstDoubt);
  }

  std::array<std::int16_t, kAreas> added_doubt_{};
  std::uint32_t candidates_ = 0;
  bool was_last_read_whole_ = false;
};

}  // namespace ebbtide
