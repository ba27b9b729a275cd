// The arena is the range of addresses that holds all managed memory. Every hook asks these
// questions first, so they are inline and take no lock.
#pragma once

#include <atomic>

#include "base/units.hpp"

namespace ebbtide::preload {

// Written once, as the last step of joining the job. The size is written after the start.
inline constinit std::atomic<Address> arena_start{0};
inline constinit std::atomic<std::size_t> arena_size{0};
// Smaller blocks are left to the next allocator. It is SIZE_MAX if there is no job to join.
inline constinit std::atomic<std::size_t> smallest_managed{SIZE_MAX};

// Written once, by the library's constructor.
inline constinit std::atomic<bool> covers_every_call{false};

// Whether every system call of every thread is safe on paged memory, wherever it is made. Only then
// may small blocks, and anonymous mappings other than a tensor allocator's, be paged.
inline bool pages_all_memory() { return covers_every_call.load(std::memory_order_relaxed); }

inline Range arena() {
  const std::size_t size = arena_size.load(std::memory_order_acquire);
  return {arena_start.load(std::memory_order_relaxed), size};
}
inline bool is_managed(const volatile void* pointer) {
  return arena().contains(address_of(pointer));
}
// Until this is true, engine(), budget_monitor(), heap() and regions() must not be used.
inline bool has_joined() { return !arena().empty(); }

}  // namespace ebbtide::preload
