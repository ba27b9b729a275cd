// A block that is freed while a stream may still touch it is held until that work has finished.
#include <utility>

#include "pool/pool_inline.hpp"

namespace ebbtide {

using pool::kNone;
using pool::UseId;

PoolOutcome Pool::record_use(Address start, StreamPoint until) {
  const SegmentId id = live_.find(start);
  if (id == kNone) return PoolOutcome::kUnknownBlock;
  if (until.stream >= kMaxStreams) return PoolOutcome::kInvalidArgument;
  return uses_.record(segments_, id, until) ? PoolOutcome::kDone : PoolOutcome::kNoMetadata;
}

void Pool::poll() {
  if (owner_ == nullptr) return;
  for (StreamId stream = 0; stream < uses_.streams(); ++stream) {
    for (UseId use = uses_.oldest(stream); use != kNone && owner_->completed(uses_[use].until);
         use = uses_.oldest(stream)) {
      end_use(use);
    }
  }
}

void Pool::complete(StreamPoint point) {
  UseId next = uses_.oldest(point.stream);
  while (next != kNone && uses_[next].until.ticket <= point.ticket) {
    end_use(std::exchange(next, uses_[next].next));
  }
}

void Pool::order_after(StreamId waiter, StreamPoint point) {
  UseId next = uses_.oldest(point.stream);
  while (next != kNone && uses_[next].until.ticket <= point.ticket) {
    const UseId use = std::exchange(next, uses_[next].next);
    if (pool::stream_of(segments_[uses_[use].segment].subpool) == waiter) end_use(use);
  }
}

void Pool::end_use(UseId use) {
  const SegmentId id = uses_[use].segment;
  uses_.drop(segments_, use);
  if (segments_[id].state != pool::State::kHeld || segments_[id].first_use != kNone) return;
  const Block block = block_of(id);
  stats_.held_bytes -= block.range.size;
  make_free(id);
  if (owner_ != nullptr) owner_->released(block);
}

}  // namespace ebbtide
