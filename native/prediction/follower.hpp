// Tracks the program's position in a plan, and says which pages it will use next.
//
// Ticks give the coarse position, and touches refine it. Threads run at their own pace, so nearby
// uses may come in any order. The plan is trusted only while it predicts most touches.
#pragma once

#include <atomic>
#include <bit>
#include <bitset>
#include <optional>

#include "platform/mapped_array.hpp"
#include "prediction/journal.hpp"

namespace ebbtide {

// Every call is signal-safe, and the follower has no lock of its own. Only one thread at a time may
// call tick(), and any may call ticks(). The other calls need the residency lock.
class Follower {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  // Advances the clock, and remembers the block whose allocation did so.
  void tick(Range block) {
    const std::uint64_t now = ticks();
    blocks_[now % kBlockHistory].start.store(block.start, std::memory_order_relaxed);
    blocks_[now % kBlockHistory].size.store(block.size, std::memory_order_relaxed);
    ticks_.store(now + 1, std::memory_order_release);
  }
  std::uint64_t ticks() const { return ticks_.load(std::memory_order_acquire); }

  void follow(const Plan& plan);
  // Returns whether the plan predicted this touch.
  bool touched(Address address, bool affects_trust);
  bool is_trusted() const { return trust_ >= kTrusted; }

  // The owner of a declared plan knows its position, and reads ahead by itself. Touches then change
  // neither the position nor the trust, and the plan only ranks victims. Any thread may set this.
  void set_declared(bool is_declared) {
    is_declared_.store(is_declared, std::memory_order_relaxed);
  }
  bool guides_read_ahead() const { return is_trusted() && !is_declared(); }

  // Visits the pages that will be touched or freed, soonest first, for at most `uses` uses and one
  // period. `visit(address, is_freed)` returns whether to go on.
  template <class Visit>
  void look_ahead(std::size_t uses, Visit visit);

 private:
  static constexpr std::size_t kBlockHistory = Journal::kMaxTicks;
  // A use may come this many places out of order.
  static constexpr std::uint64_t kReorderWindow = 128;
  // Trust is a moving average of the share of touches that were predicted, in 1024ths.
  static constexpr int kFullTrust = 1024, kTrusted = 700;

  struct Allocation {
    std::atomic<Address> start;
    std::atomic<std::size_t> size;
  };
  // A position in the plan. `number` keeps counting from one period to the next, while `index` is
  // within the period.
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
  // Returns the range from the use's address to the end of its block. It is empty if that block has
  // not been allocated yet.
  Range range_at(const Cursor& cursor) const;
  bool is_done(std::uint64_t number) const {
    return number < seen_end_ && done_[number % done_.size()];
  }
  bool is_declared() const { return is_declared_.load(std::memory_order_relaxed); }
  bool advance_to_now();
  std::uint64_t first_use_of(std::uint64_t tick) const;
  std::optional<std::uint64_t> find(Address page, std::uint64_t from, std::uint64_t to) const;
  bool match(Address page);
  void mark_done(std::uint64_t number);

  Range space_;
  std::size_t page_size_ = 0;
  MappedArray<Allocation> blocks_;
  std::atomic<std::uint64_t> ticks_{0};
  std::atomic<bool> is_declared_{false};

  Plan plan_;
  std::uint64_t ticks_seen_ = 0;
  std::uint64_t tick_start_ = 0, tick_end_ = 0;  // the present tick's uses
  // The window: the uses that are being matched with touches.
  std::uint64_t first_expected_ = 0;  // the first use still expected
  std::uint64_t seen_end_ = 0;        // one past the last use that has come
  // A ring that says which uses in the window have come.
  std::bitset<2 * kReorderWindow> done_;
  int trust_ = 0;
  unsigned misses_in_a_row_ = 0;
};

inline Range Follower::range_at(const Cursor& cursor) const {
  const PlannedUse& use = plan_.uses[cursor.index];
  if (use.block == PlannedUse::kLongLived) return {use.place, page_size_};
  const std::uint64_t tick = cursor.first_tick + use.block;
  if (tick >= ticks_seen_ || ticks_seen_ - tick > kBlockHistory) return {};
  const Allocation& block = blocks_[tick % kBlockHistory];
  const std::size_t size = block.size.load(std::memory_order_relaxed);
  const auto offset = static_cast<std::size_t>((static_cast<__uint128_t>(use.place) * size) >> 64);
  return {block.start.load(std::memory_order_relaxed) + offset, size - offset};
}

template <class Visit>
void Follower::look_ahead(std::size_t uses, Visit visit) {
  if (!advance_to_now()) return;
  const std::uint64_t end =
      std::min(seen_end_ + uses, first_expected_ + plan_.uses.size() + kReorderWindow);
  for (Cursor cursor = cursor_at(first_expected_); cursor.number < end; advance(cursor)) {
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
