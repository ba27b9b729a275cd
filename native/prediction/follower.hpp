// Keeps the program's place in a plan, and says which pages come next.
//
// Ticks give the coarse place, and touches the fine one. Threads run at their own pace, so uses
// near the place may come in any order. The plan is trusted only while it foresees most touches.
#pragma once

#include <atomic>
#include <bit>
#include <bitset>
#include <optional>

#include "platform/mapped_array.hpp"
#include "prediction/journal.hpp"

namespace ebbtide {

// Signal-safe. tick() has one caller at a time; the rest is under the residency lock.
class Follower {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  void tick(Range block) {
    const std::uint64_t now = ticks();
    blocks_[now % kRemembered].start.store(block.start, std::memory_order_relaxed);
    blocks_[now % kRemembered].size.store(block.size, std::memory_order_relaxed);
    ticks_.store(now + 1, std::memory_order_release);
  }
  std::uint64_t ticks() const { return ticks_.load(std::memory_order_acquire); }

  void follow(const Plan& plan);
  // Whether the plan foresaw it. Only touches that `matter` change the trust.
  bool touched(Address address, bool matters);
  bool is_trusted() const { return trust_ >= kTrusted; }

  // Goes through the pages that will be touched or freed, soonest first, for at most `uses` uses
  // and one period. `visit(address, is_freed)` returns whether to go on.
  template <class Visit>
  void look_ahead(std::size_t uses, Visit visit);

 private:
  static constexpr std::size_t kRemembered = Journal::kMaxTicks;
  static constexpr std::uint64_t kReach = 128;  // how far out of order a use may come
  static constexpr int kFullTrust = 1024, kTrusted = 700;

  struct Allocation {
    std::atomic<Address> start;
    std::atomic<std::size_t> size;
  };
  // Uses are numbered on through the periods.
  struct Cursor {
    std::uint64_t number;
    std::size_t index;
    std::uint64_t first_tick;  // of its period
  };
  Cursor cursor_at(std::uint64_t number) const;
  void advance(Cursor& cursor) const {
    ++cursor.number;
    if (++cursor.index != plan_.uses.size()) return;
    cursor.index = 0;
    cursor.first_tick += plan_.first_uses.size();
  }
  // From the place of the use to the end of its block. Empty if that has yet to be allocated.
  Range range_at(const Cursor& cursor) const;
  bool is_done(std::uint64_t number) const {
    return number < head_ && done_[number % done_.size()];
  }
  bool catch_up();
  std::uint64_t first_use_of(std::uint64_t tick) const;
  std::optional<std::uint64_t> find(Address page, std::uint64_t from, std::uint64_t to) const;
  bool match(Address page);
  void mark_done(std::uint64_t number);

  Range space_;
  std::size_t page_size_ = 0;
  MappedArray<Allocation> blocks_;
  std::atomic<std::uint64_t> ticks_{0};

  Plan plan_;
  std::uint64_t ticks_seen_ = 0;
  std::uint64_t tick_start_ = 0, tick_end_ = 0;  // the present tick's uses
  std::uint64_t tail_ = 0;                       // the first use still expected
  std::uint64_t head_ = 0;                       // after the last that has come
  std::bitset<2 * kReach> done_;
  int trust_ = 0;
  unsigned misses_in_a_row_ = 0;
};

inline Range Follower::range_at(const Cursor& cursor) const {
  const PlannedUse& use = plan_.uses[cursor.index];
  if (use.block == PlannedUse::kLongLived) return {use.place, page_size_};
  const std::uint64_t tick = cursor.first_tick + use.block;
  if (tick >= ticks_seen_ || ticks_seen_ - tick > kRemembered) return {};
  const Allocation& block = blocks_[tick % kRemembered];
  const std::size_t size = block.size.load(std::memory_order_relaxed);
  const auto offset = static_cast<std::size_t>((static_cast<__uint128_t>(use.place) * size) >> 64);
  return {block.start.load(std::memory_order_relaxed) + offset, size - offset};
}

template <class Visit>
void Follower::look_ahead(std::size_t uses, Visit visit) {
  if (!catch_up()) return;
  const std::uint64_t end = std::min(head_ + uses, tail_ + plan_.uses.size() + kReach);
  for (Cursor cursor = cursor_at(tail_); cursor.number < end; advance(cursor)) {
    const Range range = range_at(cursor);
    if (!space_.contains(range.start) || is_done(cursor.number)) continue;
    if (plan_.uses[cursor.index].is_free == 0) {
      if (!visit(range.start, false)) return;
      continue;
    }
    const Range pages = range.overlap(space_).inner(page_size_);
    for (Address page = pages.start; page < pages.end(); page += page_size_) {
      if (!visit(page, true)) return;
    }
  }
}

}  // namespace ebbtide
