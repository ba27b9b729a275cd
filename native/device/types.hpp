// A device's configuration, results and totals.
#pragma once

#include "pool/types.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

// The stream of blocks that belong to none. Real streams are numbered from 1.
inline constexpr StreamId kNoStream = 0;

struct DeviceConfig {
  std::size_t budget = 0;     // rounded down to pages; at least one
  std::size_t page_size = 0;  // a power of two that the driver allows; 0: its own choice
  std::size_t host_cache_bytes = 0;
  std::size_t spill_bytes = 0;
  const char* spill_path = "/dev/null";  // under 64 bytes; opens the spill file
  bool direct_io_is_buffered = false;
  std::size_t growth_unit = 256 * kMiB;
  std::size_t persistent_growth_unit = 0;  // 0: the same
  int numa_node = -1;
  bool parks_unpinned = false;  // for tests: any touch outside a pin is then fatal
};

enum class Refusal : std::uint8_t {
  kNone,
  kClosed,
  kForked,        // this process is a fork of the one that opened the device
  kUnknownBlock,  // no live block starts there
  kInvalid,
  kOverBudget,    // it cannot be resident beside what is pinned, and waiting would not help
  kOverCapacity,  // all the tiers together cannot hold it
  kNoAddresses,   // or no memory for the pool's records, or no stream numbers
  kWouldWait,     // stream pins are in the way
  kFailed,        // see `status`
};

struct [[nodiscard]] Outcome {
  constexpr Outcome() = default;
  constexpr Outcome(Refusal why) : refusal(why) {}
  constexpr Outcome(Status result)
      : refusal(result.ok() ? Refusal::kNone : Refusal::kFailed), status(result) {}

  constexpr bool ok() const { return refusal == Refusal::kNone; }

  Refusal refusal = Refusal::kNone;
  Status status;
};

// Returns from the calling function if the Outcome or Status is not ok.
#define EBBTIDE_CHECK(expression)                                            \
  do {                                                                       \
    if (const Outcome checked = (expression); !checked.ok()) return checked; \
  } while (false)

// Whether a call blocks until streams have done what it needs, or refuses with kWouldWait.
enum class WaitMode : std::uint8_t { kTry, kBlock };
enum class CountChange : std::uint8_t { kSet, kAdd, kSubtract };

struct DeviceStats {
  PoolStats pool;
  ResidencyStats residency;
  std::size_t peak_frame_bytes;
  std::size_t spilled_bytes;
  std::size_t spill_read_bytes;
  std::size_t spill_written_bytes;
};

}  // namespace ebbtide
