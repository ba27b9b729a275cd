// Calls that add memory which cannot be paged. Each waits until the budget has room for it.
#pragma once

#include <sys/types.h>

#include <cstddef>
#include <cstdint>

#include "base/units.hpp"
#include "preload/support/finally.hpp"

namespace ebbtide::preload {

// The headroom covers any growth smaller than this.
inline constexpr std::size_t kMinClaimedGrowth = 1 * kMiB;

// What one call may add to the job's memory before it returns.
struct Growth {
  std::int64_t bytes = 0;
  int memory_file = -1;  // a file in tmpfs that the call fills
  std::int64_t file_bytes_before = 0;
  std::uint32_t fork_generation = 0;  // at the time of the claim
};

// In all of these, a negative `offset` means the file's own position.
Growth growth_of_write(int descriptor, off_t offset, std::size_t size);
// For a read from the descriptor into memory that is not managed.
Growth growth_of_read(int descriptor, off_t offset, Range buffer);
// How much of `size` a copy from the descriptor can deliver in one call.
std::size_t readable_bytes(int source, off_t offset, std::size_t size);

void claim_room(Growth& growth);
void release_room(const Growth& growth);

// Claims room in the budget for the length of the call. Signal-safe.
template <class Call>
auto with_claim(Growth growth, const Call& call) {
  if (growth.bytes == 0) [[likely]] {
    return call();
  }
  claim_room(growth);
  const Finally release([&] { release_room(growth); });
  return call();
}

// Call this before making a mapping that is not managed. It makes room for one that is likely to be
// filled soon, and returns what the call itself will fill.
Growth prepare_for_mapping(std::size_t size, int protection, int flags, int descriptor,
                           off_t offset);

}  // namespace ebbtide::preload
