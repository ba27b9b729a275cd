// The pieces of split pages, and the order in which they came into memory.
#pragma once

#include <algorithm>
#include <optional>
#include <span>

#include "pages/occupancy.hpp"

namespace ebbtide {

using Split = std::uint32_t;

struct Piece {
  enum class State : std::uint8_t { kAbsent, kClean, kDirty };

  std::uint32_t checksum;  // of its part of the page's slot
  std::uint16_t place;     // in the order of arrival
  std::uint8_t run;        // how many neighbours came just before it
  State state;
};

// Guarded by the residency lock, but for the pieces of a busy page.
class PieceTable {
 public:
  struct Arrival {
    Split split;
    std::uint32_t index;
  };
  static constexpr std::size_t kMaxPieces = 1 << 15;

  [[nodiscard]] bool open(std::size_t pieces_per_page) {
    per_page_ = pieces_per_page;
    return pieces_.grow(kMaxSplits * per_page_) && pages_.grow(kMaxSplits) &&
           unused_.grow(kMaxSplits) && arrivals_.grow(kPlaces);
  }

  std::optional<Split> claim(PageIndex page, std::size_t most) {
    if (splits_ever_ - unused_count_ >= std::min(most, kMaxSplits)) return std::nullopt;
    const Split split = unused_count_ != 0 ? unused_[--unused_count_] : splits_ever_++;
    pages_[split] = page;
    return split;
  }
  // All its pieces are absent.
  void release(Split split) { unused_[unused_count_++] = split; }
  Split splits_ever() const { return splits_ever_; }
  // The page that has it, or had it last.
  PageIndex page(Split split) const { return pages_[split]; }
  std::span<Piece> of(Split split) { return {&pieces_[split * per_page_], per_page_}; }

  // Makes a piece that is in memory the newest.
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
  std::size_t age(const Piece& piece) const {
    return static_cast<std::uint16_t>(newest_ - piece.place);
  }

 private:
  static constexpr std::size_t kMaxSplits = 1 << 16, kPlaces = 1 << 16;

  Piece& at(Arrival arrival) { return of(arrival.split)[arrival.index]; }
  // A piece that leaves out of turn leaves its place behind.
  bool is_current(std::uint16_t place) {
    const Piece& piece = at(arrivals_[place]);
    return piece.state != Piece::State::kAbsent && piece.place == place;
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
  MappedArray<Piece> pieces_;
  MappedArray<PageIndex> pages_;
  MappedArray<Split> unused_;
  std::size_t unused_count_ = 0;
  Split splits_ever_ = 0;
  MappedArray<Arrival> arrivals_;
  std::uint16_t oldest_ = 0, newest_ = 0;
};

}  // namespace ebbtide
