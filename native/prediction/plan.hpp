// One period of a program's future, as the planner lays it out (src/ebbtide/_planner.py).
//
// The clock is the count of large allocations: each starts a *tick*. A plan lists, tick by tick,
// the touches and frees that it expects. It is only a hint, and any contents are harmless.
#pragma once

#include <cstdint>
#include <span>

namespace ebbtide {

struct PlannedUse {
  // Names no block: `place` is an address, the same in every period.
  static constexpr std::int32_t kLongLived = INT32_MIN;

  std::uint64_t place;    // how far into the block, in 2^64ths: its size may change with the batch
  std::int32_t block;     // the tick that allocates it, counted from the period's first
  std::uint32_t is_free;  // of the whole block, or of one long-lived page; else it is a touch
};

struct Plan {
  std::uint64_t first_tick = 0;
  std::span<const std::uint32_t> first_uses;  // of each tick
  std::span<const PlannedUse> uses;

  bool empty() const { return first_uses.empty() || uses.empty(); }
};

}  // namespace ebbtide
