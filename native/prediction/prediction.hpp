// Predicts what a program will touch next. Its allocations and touches go out through the journal
// to the planner, which is Python. Plans come back, and the follower tracks the position in them.
#pragma once

#include <string_view>

#include "prediction/follower.hpp"

namespace ebbtide {

// Every call is signal-safe, and takes no lock. The caller holds the pool lock or the residency
// lock where that is stated below. Nothing is recorded until the journal is open and start() is
// called.
class Prediction {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size);
  Journal& journal() { return journal_; }
  Follower& follower() { return follower_; }

  // With `tracing` every event is recorded, and otherwise only those that the planner needs.
  void start(bool tracing);
  // Call this in the child of a fork, which must not write to its parent's journal.
  void forget();
  bool is_started() const { return level_.load(std::memory_order_acquire) != Level::kNothing; }
  bool is_tracing() const { return level_.load(std::memory_order_acquire) == Level::kEverything; }

  // These two need the pool lock.
  void allocated(Range block, std::uint32_t site = 0) {
    if (is_recorded(block)) record_allocation(block, site);
  }
  void freed(Range block) {
    if (is_recorded(block)) journal_.record(EventKind::kFree, block);
  }

  // These two record only while tracing. Any thread may call them.
  void trace(EventKind kind, Range range) {
    if (is_tracing()) journal_.record(kind, range);
  }
  void trace_site(std::uint32_t site, std::string_view text);

  // These two need the residency lock. The first says whether a trusted plan predicted the touch.
  bool touched(EventKind kind, Address address, bool affects_trust);
  void want_plans(bool wanted) {
    if (is_started()) journal_.want_plans(wanted);
  }

  // The planner's clock counts allocations of this size or more. Smaller ones vary between steps.
  static constexpr std::size_t smallest_ticking(std::size_t page_size) { return page_size / 8; }

 private:
  enum class Level : std::uint8_t { kNothing, kTicks, kEverything };

  bool is_recorded(Range block) const {
    return is_started() && (block.size >= smallest_ticking_ || is_tracing());
  }
  void record_allocation(Range block, std::uint32_t site);

  Journal journal_;
  Follower follower_;
  Range space_;
  std::size_t smallest_ticking_ = 0;
  std::atomic<Level> level_{Level::kNothing};
  bool planner_knows_ticks_ = false;
};

}  // namespace ebbtide
