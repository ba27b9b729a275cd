// The subpages of split pages, and the order in which they came into memory.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "ledger/protocol.hpp"
#include "pages/occupancy.hpp"

namespace ebbtide {

using Split = std::uint32_t;  // one split page's entry in the table

struct Subpage {
  enum class State : std::uint8_t { kAbsent, kClean, kDirty };

  std::uint32_t checksum;  // of its part of the page's slot
  std::uint16_t place;     // in the order of arrival
  std::uint8_t run;        // how many neighbours were loaded just before it
  State state;

  bool is_resident() const { return state != State::kAbsent; }
};

// The residency lock guards it, except for the subpages of a busy page.
class SubpageTable {
 public:
  struct Arrival {
    Split split;
    std::uint32_t index;
  };

  [[nodiscard]] bool open(std::size_t subpages_per_page) {
    per_page_ = subpages_per_page;
    return subpages_.grow(kMaxSplits * per_page_) && pages_.grow(kMaxSplits) &&
           unused_.grow(kMaxSplits) && arrivals_.grow(kPlaces);
  }

  std::optional<Split> claim(PageIndex page, std::size_t max_splits) {
    if (splits_ever_ - unused_count_ >= std::min(max_splits, kMaxSplits)) return std::nullopt;
    const Split split = unused_count_ != 0 ? unused_[--unused_count_] : splits_ever_++;
    pages_[split] = page;
    return split;
  }
  // All its subpages must be absent.
  void release(Split split) { unused_[unused_count_++] = split; }
  Split splits_ever() const { return splits_ever_; }
  // The page that has this entry, or had it last.
  PageIndex page(Split split) const { return pages_[split]; }
  std::span<Subpage> of(Split split) { return {&subpages_[split * per_page_], per_page_}; }

  // Makes a subpage that is in memory the newest.
  void enqueue(Arrival arrival) {
    if (static_cast<std::uint16_t>(newest_ + 1) == oldest_) compact();
    at(arrival).place = newest_;
    arrivals_[newest_++] = arrival;
  }
  // Takes the oldest out of the order.
  std::optional<Arrival> dequeue() {
    while (oldest_ != newest_) {
      const std::uint16_t place = oldest_++;
      if (is_current(place)) return arrivals_[place];
    }
    return std::nullopt;
  }
  // How many have arrived since this one, which is in memory.
  std::size_t age(const Subpage& subpage) const {
    return static_cast<std::uint16_t>(newest_ - subpage.place);
  }

 private:
  static constexpr std::size_t kMaxSplits = 1 << 16, kPlaces = 1 << 16;
  static_assert(kMaxSubpages < kPlaces);

  Subpage& at(Arrival arrival) { return of(arrival.split)[arrival.index]; }
  // A subpage that is dropped out of turn leaves a stale place in the order.
  bool is_current(std::uint16_t place) {
    const Subpage& subpage = at(arrivals_[place]);
    return subpage.is_resident() && subpage.place == place;
  }
  void compact() {
    const std::uint16_t end = std::exchange(newest_, oldest_);
    for (std::uint16_t place = oldest_; place != end; ++place) {
      if (!is_current(place)) continue;
      at(arrivals_[place]).place = newest_;
      arrivals_[newest_++] = arrivals_[place];
    }
  }

  std::size_t per_page_ = 0;
  MappedArray<Subpage> subpages_;
  MappedArray<PageIndex> pages_;
  MappedArray<Split> unused_;
  std::size_t unused_count_ = 0;
  Split splits_ever_ = 0;
  MappedArray<Arrival> arrivals_;
  std::uint16_t oldest_ = 0, newest_ = 0;
};

}  // namespace ebbtide
