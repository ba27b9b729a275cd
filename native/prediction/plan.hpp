// A plan describes one period of a program that repeats. The planner, which is Python, writes it.
//
// Time is the count of large allocations: each starts a *tick*. A plan lists, tick by tick, the
// touches and frees that it expects. It is only a hint, so no contents can do harm.
#pragma once

#include <cstdint>
#include <span>

namespace ebbtide {

struct PlannedUse {
  // With this as its `block`, a use's `place` is an address that is the same in every period.
  static constexpr std::int32_t kLongLived = INT32_MIN;

  // The offset as a fraction of the block, in 2^64ths, because its size may change with the batch.
  std::uint64_t place;
  std::int32_t block;  // the tick that allocates it, counted from the period's first
  // Nonzero for a free of the whole block, or of one long-lived page. Zero for a touch.
  std::uint32_t is_free;
};

struct Plan {
  std::uint64_t first_tick = 0;
  std::span<const std::uint32_t> first_uses;  // for each tick, its first index in `uses`
  std::span<const PlannedUse> uses;

  bool empty() const { return first_uses.empty() || uses.empty(); }
};

}  // namespace ebbtide
