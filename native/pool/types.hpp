// The pool's requests, results and configuration.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/units.hpp"

namespace ebbtide {

inline constexpr std::size_t kMinAlignment = 64;

// Streams are numbered densely from 0, and the owner reuses the numbers of closed ones.
using StreamId = std::uint32_t;
inline constexpr StreamId kMaxStreams = 4096;

// Long-lived blocks get slabs of their own, so that they do not fragment the others' space.
enum class Region : std::uint8_t { kCommon, kPersistent };

// A point in a stream's work. Tickets count up: once one has completed, so has every lower ticket
// of that stream.
struct StreamPoint {
  StreamId stream = 0;
  std::uint64_t ticket = 0;
};

struct Request {
  std::size_t size = 0;                   // 0 gets the smallest block
  std::size_t alignment = kMinAlignment;  // a power of two, or 0 for any
  std::uint32_t tag = 0;                  // opaque to the pool
  Region region = Region::kCommon;
  StreamId stream = 0;
};

struct Block {
  Range range;  // the size is the rounded one
  std::uint32_t tag = 0;
  // This is its slab's region, which differs from the request's if that region had no room.
  Region region = Region::kCommon;
  StreamId stream = 0;
  // If this is set, any freed part of the block is held, and PoolOwner::released reports it later.
  bool has_pending_uses = false;
};

// A slab, or a free range within one.
struct Extent {
  Range range;
  Region region = Region::kCommon;
  StreamId stream = 0;
};

// The pool calls these from inside its own methods, so none of them may call the pool.
class PoolOwner {
 public:
  // Says whether the stream has passed this point. It must not block.
  virtual bool completed(StreamPoint point) = 0;
  // Says whether all work queued on the stream so far has finished. Until then, that work may still
  // touch the stream's free ranges, so its idle slabs stay with it. This call may wait.
  virtual bool drained(StreamId stream) = 0;
  // A held block has just become free.
  virtual void released(const Block& block) = 0;

 protected:
  ~PoolOwner() = default;
};

struct PoolConfig {
  Range space;
  // A slab is the smallest multiple of this that fits the request. 0 takes the whole space as one
  // slab, which suits one stream only.
  std::size_t growth_unit = 0;
  std::size_t persistent_growth_unit = 0;  // 0: the same as growth_unit
  // Every start and size is a multiple of this. It is rounded up to a power of two, and to at least
  // kMinAlignment.
  std::size_t granule = kMinAlignment;
  // Without an owner, a use ends only when the pool is told so, and every stream counts as drained.
  PoolOwner* owner = nullptr;
};

struct PoolStats {
  std::size_t total_bytes = 0;  // in slabs: used + held + idle
  std::size_t used_bytes = 0;
  std::size_t held_bytes = 0;
  std::size_t idle_bytes = 0;
  std::size_t peak_total_bytes = 0;
  std::size_t peak_used_bytes = 0;
  std::size_t peak_busy_bytes = 0;  // of used + held
  std::size_t live_blocks = 0;
  std::size_t slabs = 0;
  std::size_t metadata_bytes = 0;
};

// Anything but kDone means that nothing changed.
enum class PoolOutcome : std::uint8_t { kDone, kUnknownBlock, kInvalidArgument, kNoMetadata };

}  // namespace ebbtide
