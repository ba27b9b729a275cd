// How much freed memory the threads' caches may keep. The budget monitor sets this from the room
// that the job has left, and each thread heeds it when its cache next runs empty or full.
#pragma once

#include <algorithm>
#include <atomic>

#include "base/units.hpp"

namespace ebbtide::preload {

inline constexpr std::int64_t kMinCacheAllowance = 2 * kMiB, kMaxCacheAllowance = 64 * kMiB;

// For all threads of the process together.
inline constinit std::atomic<std::size_t> cache_allowance{kMinCacheAllowance};
// The job is evicting pages, or soon will be.
inline constinit std::atomic<bool> is_memory_short{false};

inline void set_cache_allowance(std::int64_t job_bytes_left, std::int64_t headroom) {
  cache_allowance = std::clamp(job_bytes_left / 64, kMinCacheAllowance, kMaxCacheAllowance);
  is_memory_short = job_bytes_left < headroom;
}

}  // namespace ebbtide::preload
