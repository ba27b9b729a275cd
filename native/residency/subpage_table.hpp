// The records of split pages and their subpages, and the order in which subpages are evicted.
#pragma once

#include <optional>
#include <span>

#include "policy/miss_burst.hpp"
#include "storage/subpage_batch.hpp"

namespace ebbtide {

using Split = std::uint32_t;      // one split page's entry in the table
using SubpageId = std::uint32_t;  // neighbours in a page have consecutive ids

struct SplitPage {
  PageIndex page;
  std::uint32_t resident;  // how many of its subpages are in memory
  std::uint32_t stored;    // and how many in the compressed store
  std::uint32_t used_at;   // the policy's clock at its last miss
  MissBurst burst;
  Packing packing;
  std::uint8_t saves_until_trial;  // of its packing
  bool is_used_whole;              // its next miss joins it
  bool is_writable;                // for a backend that opens whole pages
  bool was_used;                   // since the store last looked at it for a victim
  bool is_idle;                    // it has had no miss since the last sweep of the store
};

struct Subpage {
  bool is_resident() const { return home == Home::kMemory; }

  std::uint32_t checksum;  // of its contents when they were last saved
  std::uint32_t stamp;     // the subpages' clock when it was last loaded or evicted
  // By its home: the repeated word, its place in the store, or its older and newer neighbours.
  std::array<std::uint32_t, 2> place;
  Home home;
  std::uint8_t run;          // the length of the run that last loaded it; 0 if none has
  bool is_dirty : 1;         // its slot does not hold its contents
  bool is_in_transit : 1;    // a thread is moving it, with the lock released
  std::uint8_t returns : 2;  // how often in a row it has come back soon after its eviction
  std::uint8_t chances : 3;  // how many turns at eviction it will be passed over
};

// The residency lock guards it.
class SubpageTable {
 public:
  static constexpr SubpageId kNone = UINT32_MAX;

  [[nodiscard]] bool open(std::size_t subpages_per_page, std::size_t max_splits) {
    shift_ = std::countr_zero(subpages_per_page);
    max_splits = std::min<std::size_t>(max_splits, kNone >> shift_);
    return subpages_.grow(max_splits << shift_) && unused_.grow(max_splits) &&
           pages_.grow(max_splits);
  }

  std::size_t per_page() const { return std::size_t{1} << shift_; }
  std::size_t splits() const { return splits_ever_ - unused_count_; }
  Split splits_ever() const { return splits_ever_; }
  bool is_full() const { return splits() == pages_.size(); }
  Split claim(PageIndex page) {
    const Split split = unused_count_ != 0 ? unused_[--unused_count_] : splits_ever_++;
    pages_[split] = {};
    pages_[split].page = page;
    std::ranges::fill(subpages_of(split), Subpage{});
    return split;
  }
  // None of its subpages may be in memory or in the store.
  void release(Split split) { unused_[unused_count_++] = split; }

  SplitPage& entry(Split split) { return pages_[split]; }
  SplitPage& entry_of(SubpageId id) { return pages_[id >> shift_]; }
  SubpageId first_id(Split split) const { return split << shift_; }
  std::size_t index_in_page(SubpageId id) const { return id & (per_page() - 1); }
  Subpage& operator[](SubpageId id) { return subpages_[id]; }
  std::span<Subpage> subpages_of(Split split) { return {&subpages_[first_id(split)], per_page()}; }

  // The order holds the subpages that are in memory.
  SubpageId oldest() const { return ends_[kOlder]; }
  SubpageId newer(SubpageId id) const { return subpages_[id].place[kNewer]; }
  void enqueue(SubpageId id) {
    subpages_[id].place = {ends_[kNewer], kNone};
    link_to(ends_[kNewer], kNewer) = id;
    ends_[kNewer] = id;
  }
  void dequeue(SubpageId id) {
    const auto [older, newer] = subpages_[id].place;
    link_to(older, kNewer) = newer;
    link_to(newer, kOlder) = older;
  }

 private:
  static constexpr std::size_t kOlder = 0, kNewer = 1;

  // Beyond the last subpage on one side lies the record of the end on the other.
  SubpageId& link_to(SubpageId from, std::size_t side) {
    return from == kNone ? ends_[1 - side] : subpages_[from].place[side];
  }

  int shift_ = 0;
  MappedArray<Subpage> subpages_;
  MappedArray<SplitPage> pages_;
  MappedArray<Split> unused_;
  std::size_t unused_count_ = 0;
  Split splits_ever_ = 0;
  std::array<SubpageId, 2> ends_{kNone, kNone};  // the oldest and the newest
};

}  // namespace ebbtide
