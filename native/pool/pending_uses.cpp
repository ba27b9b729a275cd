#include "pool/pending_uses.hpp"

#include <bit>

namespace ebbtide::pool {

bool PendingUses::record(Segments& segments, SegmentId id, StreamPoint until) {
  UseId use = find(segments[id], until.stream);
  if (use == kNone) {
    if (!queues_.grow(std::bit_ceil(until.stream + 1)) || !uses_.reserve(1)) return false;
    use = add(segments, id, until);
  } else {
    if (uses_[use].until.ticket >= until.ticket) return true;
    dequeue(use);
    uses_[use].until = until;
  }
  // Tickets nearly always arrive in order, so the search starts from the newest.
  UseId previous = queues_[until.stream].tail;
  while (uses_[previous].until.ticket > until.ticket) previous = uses_[previous].previous;
  enqueue_after(use, previous);
  return true;
}

bool PendingUses::reserve_copies(const Segments& segments, SegmentId id, std::size_t copies) {
  std::size_t needed = 0;
  for (UseId use = segments[id].first_use; use != kNone; use = uses_[use].sibling) needed += copies;
  return uses_.reserve(needed);
}

void PendingUses::copy(Segments& segments, SegmentId from, SegmentId to) {
  for (UseId use = segments[from].first_use; use != kNone; use = uses_[use].sibling) {
    enqueue_after(add(segments, to, uses_[use].until), use);
  }
}

void PendingUses::drop(Segments& segments, UseId id) {
  UseId* link = &segments[uses_[id].segment].first_use;
  while (*link != id) link = &uses_[*link].sibling;
  *link = uses_[id].sibling;
  dequeue(id);
  uses_.give_back(id);
}

UseId PendingUses::find(const Segment& segment, StreamId stream) const {
  UseId use = segment.first_use;
  while (use != kNone && uses_[use].until.stream != stream) use = uses_[use].sibling;
  return use;
}

UseId PendingUses::add(Segments& segments, SegmentId id, StreamPoint until) {
  const UseId use = uses_.take();
  uses_[use] = {.until = until, .segment = id, .sibling = segments[id].first_use};
  segments[id].first_use = use;
  return use;
}

void PendingUses::enqueue_after(UseId id, UseId previous) {
  Use& use = uses_[id];
  Queue& queue = queues_[use.until.stream];
  UseId& forward = previous == kNone ? queue.head : uses_[previous].next;
  use.previous = previous;
  use.next = forward;
  forward = id;
  (use.next == kNone ? queue.tail : uses_[use.next].previous) = id;
}

void PendingUses::dequeue(UseId id) {
  const Use& use = uses_[id];
  Queue& queue = queues_[use.until.stream];
  (use.previous == kNone ? queue.head : uses_[use.previous].next) = use.next;
  (use.next == kNone ? queue.tail : uses_[use.next].previous) = use.previous;
}

const char* PendingUses::check(const Segments& segments) const {
  std::size_t on_segments = 0;
  for (SegmentId id = segments.first(); id != kNone; id = segments[id].next) {
    for (UseId use = segments[id].first_use; use != kNone; use = uses_[use].sibling) {
      if (!uses_.in_range(use) || uses_[use].segment != id || ++on_segments > uses_.taken()) {
        return "a segment's list of uses has a bad link";
      }
    }
  }

  std::size_t queued = 0;
  for (StreamId stream = 0; stream < streams(); ++stream) {
    UseId previous = kNone;
    for (UseId id = oldest(stream); id != kNone; previous = id, id = uses_[id].next) {
      if (!uses_.in_range(id) || uses_[id].previous != previous) {
        return "a queue of uses has a bad link";
      }
      const Use& use = uses_[id];
      if (use.until.ticket < uses_[previous].until.ticket) return "a queue of uses is out of order";
      if (!segments.in_range(use.segment) || find(segments[use.segment], stream) != id) {
        return "a queued use is not its segment's one use on that stream";
      }
      ++queued;
    }
    if (queues_[stream].tail != previous) return "a queue of uses has the wrong tail";
  }
  return queued == uses_.taken() && on_segments == queued ? nullptr : "a use was lost";
}

}  // namespace ebbtide::pool
