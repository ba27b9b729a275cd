// Streams, their points, and waiting for them.
#include <algorithm>

#include "device/device.hpp"

namespace ebbtide {

// Keeps a stream open for a scope in which the lock is let go.
class Device::Borrowed {
 public:
  Borrowed(Device& device, Timeline& timeline) : device_(device), timeline_(timeline) {
    ++timeline.waiters;
  }
  Borrowed(const Borrowed&) = delete;
  Borrowed& operator=(const Borrowed&) = delete;
  ~Borrowed() {
    if (--timeline_.waiters == 0) device_.quiet_.notify_all();
  }

 private:
  Device& device_;
  Timeline& timeline_;
};

Timeline* Device::find_stream(StreamId stream) {
  const bool is_open = stream - 1 < timelines_.size() && timelines_[stream - 1].is_open();
  return is_open ? &timelines_[stream - 1] : nullptr;
}

bool Device::completed(StreamPoint point) {
  Timeline* timeline = find_stream(point.stream);
  return timeline == nullptr || timeline->completed(point.ticket);
}

// Work touches only what it has pinned.
bool Device::drained(StreamId stream) {
  Timeline* timeline = find_stream(stream);
  if (timeline == nullptr) return true;
  end_pins(*timeline);
  return timeline->pins.empty();
}

Outcome Device::add_stream(NativeStream handle, bool owned, StreamId& stream) {
  stream = 1;
  while (find_stream(stream) != nullptr) ++stream;
  if (stream == kMaxStreams) return Refusal::kNoAddresses;
  if (stream > timelines_.size()) timelines_.emplace_back();
  timelines_[stream - 1].open(*driver_, handle, owned);
  timelines_[stream - 1].closing = false;
  return {};
}

Outcome Device::create_stream(StreamId& stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  NativeStream handle = 0;
  EBBTIDE_CHECK(driver_->create_stream(handle));
  const Outcome added = add_stream(handle, true, stream);
  if (!added.ok()) driver_->destroy_stream(handle);
  return added;
}

Outcome Device::import_stream(NativeStream handle, StreamId& stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  stream = 1;
  for (const Timeline& timeline : timelines_) {
    if (timeline.is_open() && timeline.handle() == handle) return {};
    ++stream;
  }
  return add_stream(handle, false, stream);
}

Outcome Device::close_stream(StreamId stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  return retire_stream(stream);
}

Outcome Device::retire_stream(StreamId stream) {
  if (Timeline* ending = find_stream(stream)) {
    ending->closing = true;
    while (ending->closing && ending->waiters != 0) quiet_.wait(lock_);
    if (!ending->closing) return {};  // another thread has closed it, and its number is reused
  }
  const Outcome outcome = drain(stream);
  Timeline* timeline = find_stream(stream);
  if (timeline == nullptr) return outcome;
  while (timeline->waiters != 0) quiet_.wait(lock_);
  if (!timeline->is_open()) return outcome;
  timeline->close();
  poll();
  return outcome;
}

Outcome Device::drain(StreamId stream) {
  Timeline* timeline = find_stream(stream);
  return timeline != nullptr ? await({stream, timeline->last()}, Patience::kWait) : Outcome{};
}

Outcome Device::handle_of(StreamId stream, NativeStream& handle) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  const Timeline* timeline = find_stream(stream);
  if (timeline == nullptr) return Refusal::kInvalid;
  handle = timeline->handle();
  return {};
}

Outcome Device::record(StreamId stream, StreamPoint& point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  Timeline* timeline = find_stream(stream);
  if (timeline == nullptr) return closed_ ? Refusal::kClosed : Refusal::kInvalid;
  point = {stream, timeline->promise()};
  return timeline->flush();
}

Outcome Device::promise(StreamId stream, StreamPoint& point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  Timeline* timeline = find_stream(stream);
  if (timeline == nullptr) return closed_ ? Refusal::kClosed : Refusal::kInvalid;
  point = {stream, timeline->promise()};
  return {};
}

Outcome Device::query(StreamPoint point, bool& complete) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  std::shared_ptr<Marker> marker;
  if (Timeline* timeline = find_stream(point.stream)) {
    EBBTIDE_CHECK(timeline->marker_for(point.ticket, marker));
  }
  complete = marker == nullptr;
  return {};
}

Outcome Device::wait(StreamPoint point, Patience patience) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  return await(point, patience);
}

// Lets go of the lock while it waits.
Outcome Device::await(StreamPoint point, Patience patience) {
  for (bool waited = false; Timeline* timeline = find_stream(point.stream); waited = true) {
    std::shared_ptr<Marker> marker;
    EBBTIDE_CHECK(timeline->marker_for(point.ticket, marker));
    if (marker == nullptr) break;
    if (waited && patience == Patience::kNone) return Refusal::kWouldWait;
    const Borrowed marker_in_use(*this, *timeline);
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(driver_->wait(marker->event));
  }
  poll();
  return {};
}

Outcome Device::synchronize() {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  for (StreamId stream = 1; stream <= timelines_.size(); ++stream) EBBTIDE_CHECK(drain(stream));
  return {};
}

Outcome Device::order_after(StreamId stream, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  Timeline* waiter = find_stream(stream);
  if (waiter == nullptr || waiter->closing) return Refusal::kInvalid;
  Timeline* timeline = find_stream(point.stream);
  if (timeline == nullptr) return {};
  std::shared_ptr<Marker> marker;
  EBBTIDE_CHECK(timeline->marker_for(point.ticket, marker));
  if (marker == nullptr) return {};
  const NativeStream handle = waiter->handle();
  const Borrowed marker_in_use(*this, *timeline), handle_in_use(*this, *waiter);
  const Unlocked unlocked(lock_);
  return driver_->order_after(handle, marker->event);
}

Outcome Device::note_order(StreamId stream, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  Timeline* waiter = find_stream(stream);
  if (waiter == nullptr) return Refusal::kInvalid;
  pool_->order_after(stream, point);
  // Those blocks are safe for this stream alone, so it does not count as drained before the point.
  const PinRequest nothing{};
  trail({&nothing, 1}, {stream, waiter->promise()});
  return waiter->flush();
}

Outcome Device::copy(StreamId stream, Address to, Address from, std::size_t size, CopyKind kind) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  Timeline* timeline = find_stream(stream);
  // A host stream's queued copies come here as they run, which may be while it drains.
  if (timeline == nullptr || (timeline->closing && !traits_.host_addressable)) {
    return Refusal::kInvalid;
  }
  const NativeStream handle = timeline->handle();
  const Borrowed handle_in_use(*this, *timeline);
  const Unlocked unlocked(lock_);
  return size != 0 ? driver_->copy(handle, to, from, size, kind) : Status{};
}

}  // namespace ebbtide
