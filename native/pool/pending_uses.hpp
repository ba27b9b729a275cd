// Records which streams may still touch which segments, and until when. It has no lock.
#pragma once

#include "pool/segments.hpp"

namespace ebbtide::pool {

using UseId = RecordId;

// A use is on two lists: its segment's, and its stream's queue in ticket order. A segment keeps
// only its latest use on each stream.
class PendingUses {
 public:
  struct Use {
    StreamPoint until;
    SegmentId segment = kNone;
    UseId sibling = kNone;  // the next use of the same segment
    UseId previous = kNone;
    UseId next = kNone;
  };

  // Returns false, and changes nothing, if there is no memory for the record.
  [[nodiscard]] bool record(Segments& segments, SegmentId id, StreamPoint until);

  // Reserves the records for `copies` calls of copy() from the segment `id`.
  [[nodiscard]] bool reserve_copies(const Segments& segments, SegmentId id, std::size_t copies);
  void copy(Segments& segments, SegmentId from, SegmentId to);

  void drop(Segments& segments, UseId id);

  const Use& operator[](UseId id) const { return uses_[id]; }
  UseId oldest(StreamId stream) const { return stream < streams() ? queues_[stream].head : kNone; }
  // No stream from this number up has a use.
  StreamId streams() const { return static_cast<StreamId>(queues_.size()); }
  std::size_t bytes() const { return uses_.bytes() + queues_.size() * sizeof(Queue); }

  // Returns null if the invariant holds, and otherwise says what is broken.
  const char* check(const Segments& segments) const;

 private:
  struct Queue {
    UseId head;
    UseId tail;
  };

  UseId find(const Segment& segment, StreamId stream) const;
  UseId add(Segments& segments, SegmentId id, StreamPoint until);
  void enqueue_after(UseId id, UseId previous);
  void dequeue(UseId id);

  RecordTable<Use> uses_;
  MappedArray<Queue> queues_;
};

}  // namespace ebbtide::pool
