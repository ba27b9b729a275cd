// Streams, their points, and waiting for them.
#include "device/device.hpp"

namespace ebbtide {

// Keeps a stream open during a scope in which the lock is released.
class Device::StreamInUse {
 public:
  StreamInUse(Device& device, Timeline& timeline) : device_(device), timeline_(timeline) {
    ++timeline.users;
  }
  StreamInUse(const StreamInUse&) = delete;
  StreamInUse& operator=(const StreamInUse&) = delete;
  ~StreamInUse() {
    if (--timeline_.users == 0) device_.activity_ended_.notify_all();
  }

 private:
  Device& device_;
  Timeline& timeline_;
};

bool Device::completed(StreamPoint point) {
  Timeline* timeline = streams_.find(point.stream);
  return timeline == nullptr || timeline->completed(point.ticket);
}

// Work touches only what it has pinned, so a stream without pins counts as drained.
bool Device::drained(StreamId stream) {
  Timeline* timeline = streams_.find(stream);
  if (timeline == nullptr) return true;
  end_completed_pins(*timeline);
  return timeline->pins.empty();
}

Outcome Device::create_stream(StreamId& stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  NativeStream handle = 0;
  EBBTIDE_CHECK(driver_->create_stream(handle));
  if (streams_.add(*driver_, handle, true, stream)) return {};
  driver_->destroy_stream(handle);
  return Refusal::kNoAddresses;
}

Outcome Device::import_stream(NativeStream handle, StreamId& stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  if (const std::optional<StreamId> known = streams_.id_of(handle)) {
    stream = *known;
    return {};
  }
  return streams_.add(*driver_, handle, false, stream) ? Refusal::kNone : Refusal::kNoAddresses;
}

Outcome Device::import_queue(HostQueue& queue, StreamId& stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  Driver& events = traits_.host_addressable ? *driver_ : queue_events_;
  return streams_.add(events, address_of(&queue), false, stream) ? Refusal::kNone
                                                                 : Refusal::kNoAddresses;
}

Outcome Device::close_stream(StreamId stream) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  return wait_and_close(stream);
}

Outcome Device::wait_and_close(StreamId stream) {
  if (Timeline* ending = streams_.find(stream)) {
    ending->closing = true;
    while (ending->closing && ending->users != 0) activity_ended_.wait(lock_);
    if (!ending->closing) return {};  // another thread has closed it, and its number is reused
  }
  const Outcome outcome = wait_for_stream(stream);
  Timeline* timeline = streams_.find(stream);
  if (timeline == nullptr) return outcome;
  while (timeline->users != 0) activity_ended_.wait(lock_);
  if (!timeline->is_open()) return outcome;
  timeline->close();
  poll();
  return outcome;
}

Outcome Device::wait_for_stream(StreamId stream) {
  Timeline* timeline = streams_.find(stream);
  return timeline != nullptr ? wait_for_point({stream, timeline->final_ticket()}, WaitMode::kBlock)
                             : Outcome{};
}

Outcome Device::handle_of(StreamId stream, NativeStream& handle) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  const Timeline* timeline = streams_.find(stream);
  if (timeline == nullptr) return Refusal::kInvalid;
  handle = timeline->handle();
  return {};
}

Outcome Device::issue_point(StreamId stream, StreamPoint& point) {
  Timeline* timeline = streams_.find(stream);
  if (timeline == nullptr) return closed_ ? Refusal::kClosed : Refusal::kInvalid;
  point = {stream, timeline->issue_ticket()};
  return {};
}

Outcome Device::record(StreamId stream, StreamPoint& point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  EBBTIDE_CHECK(issue_point(stream, point));
  return streams_.find(stream)->flush();
}

Outcome Device::record_lazily(StreamId stream, StreamPoint& point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  return issue_point(stream, point);
}

Outcome Device::query(StreamPoint point, bool& complete) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  std::shared_ptr<RecordedEvent> event;
  if (Timeline* timeline = streams_.find(point.stream)) {
    EBBTIDE_CHECK(timeline->pending_event(point.ticket, event));
  }
  complete = event == nullptr;
  return {};
}

Outcome Device::wait(StreamPoint point, WaitMode mode) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  return wait_for_point(point, mode);
}

// Releases the lock while it waits.
Outcome Device::wait_for_point(StreamPoint point, WaitMode mode) {
  for (bool waited = false; Timeline* timeline = streams_.find(point.stream); waited = true) {
    std::shared_ptr<RecordedEvent> event;
    EBBTIDE_CHECK(timeline->pending_event(point.ticket, event));
    if (event == nullptr) break;
    if (waited && mode == WaitMode::kTry) return Refusal::kWouldWait;
    const StreamInUse event_in_use(*this, *timeline);
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(timeline->driver().wait(event->native));
  }
  poll();
  return {};
}

Outcome Device::synchronize() {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  for (StreamId stream = 1; stream <= streams_.max_id(); ++stream) {
    EBBTIDE_CHECK(wait_for_stream(stream));
  }
  return {};
}

Outcome Device::order_after(StreamId stream, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  Timeline* waiter = streams_.find(stream);
  if (waiter == nullptr || waiter->closing) return Refusal::kInvalid;
  Timeline* timeline = streams_.find(point.stream);
  if (timeline == nullptr) return {};
  if (&timeline->driver() != &waiter->driver()) return wait_for_point(point, WaitMode::kBlock);
  std::shared_ptr<RecordedEvent> event;
  EBBTIDE_CHECK(timeline->pending_event(point.ticket, event));
  if (event == nullptr) return {};
  const NativeStream handle = waiter->handle();
  const StreamInUse event_in_use(*this, *timeline), handle_in_use(*this, *waiter);
  const Unlocked unlocked(lock_);
  return waiter->driver().order_after(handle, event->native);
}

Outcome Device::note_order(StreamId stream, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  Timeline* waiter = streams_.find(stream);
  if (waiter == nullptr) return Refusal::kInvalid;
  pool_->order_after(stream, point);
  // The released blocks are safe for this stream alone. An empty pin keeps it from counting as
  // drained, and so from passing its slabs to other streams, until the point is complete.
  const PinRequest nothing{};
  leave_to_stream({&nothing, 1}, {stream, waiter->issue_ticket()});
  return waiter->flush();
}

Outcome Device::copy(StreamId stream, Address to, Address from, std::size_t size, CopyKind kind) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  Timeline* timeline = streams_.find(stream);
  // A host stream's queued copies come here when they run, which may be while it is closing.
  if (timeline == nullptr || (timeline->closing && !traits_.host_addressable)) {
    return Refusal::kInvalid;
  }
  const NativeStream handle = timeline->handle();
  const StreamInUse handle_in_use(*this, *timeline);
  const Unlocked unlocked(lock_);
  return size != 0 ? driver_->copy(handle, to, from, size, kind) : Status{};
}

}  // namespace ebbtide
