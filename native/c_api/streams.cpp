// Streams, their copies and their events.
#include <algorithm>
#include <cstring>

#include "c_api/handles.hpp"

namespace ebbtide::c_api {

ebbtide_status start_thread_of(ebbtide_stream& stream) {
  if (stream.thread != nullptr) return EBBTIDE_OK;
  auto thread = std::make_unique<TaskThread>();
  if (!thread->has_started()) return fail(EBBTIDE_FAILED, "cannot start a thread for the stream");
  Device& device = stream.device.core;
  EBBTIDE_REQUIRE(report(stream.device, device.import_queue(thread->progress(), stream.thread_id)));
  stream.thread = std::move(thread);
  return EBBTIDE_OK;
}

void note_outcome(ebbtide_device& device, Outcome outcome) {
  if (outcome.ok()) return;
  const Locked locked(device.lock);
  if (device.unreported_failure.ok()) device.unreported_failure = outcome;
}

namespace {

void queue_wait(ebbtide_stream& stream, StreamPoint point) {
  ebbtide_device& device = stream.device;
  stream.thread->add([&device, point] { note_outcome(device, device.core.wait(point)); });
}

StreamPoint work_of(const ebbtide_event& event) {
  return {static_cast<StreamId>(event.opaque[0]), event.opaque[1]};
}
// The same moment on the thread of an accelerator's stream.
StreamPoint moves_of(const ebbtide_event& event) {
  return {static_cast<StreamId>(event.opaque[2]), event.opaque[3]};
}

// This needs the lock.
ebbtide_status record(ebbtide_stream& stream, ebbtide_event& event) {
  ebbtide_device& device = stream.device;
  StreamPoint work, moves;
  EBBTIDE_REQUIRE(report(device, device.core.record(stream.id, work)));
  if (!device.is_host && stream.thread != nullptr) {
    EBBTIDE_REQUIRE(report(device, device.core.record(stream.thread_id, moves)));
  }
  event = {&device, {work.stream, work.ticket, moves.stream, moves.ticket}};
  return EBBTIDE_OK;
}

ebbtide_status enrol(std::unique_ptr<ebbtide_stream> made, ebbtide_stream** stream) {
  *stream = made.release();
  (*stream)->device.streams.push_back(*stream);
  return EBBTIDE_OK;
}

ebbtide_status copy(ebbtide_stream* stream, const ebbtide_use& use, const void* memory) {
  EBBTIDE_REQUIRE(enter(stream, {use.buffer, memory}));
  if (use.size == 0) return EBBTIDE_OK;
  ebbtide_device& device = stream->device;
  ebbtide_pin* pin = nullptr;
  EBBTIDE_REQUIRE(ebbtide_pin_buffers(&device, &use, 1, stream, &pin));
  const Address place = use.buffer->block.range.start + use.offset, host = address_of(memory);
  const Address to = use.write ? place : host, from = use.write ? host : place;
  Outcome outcome;
  if (device.is_host) {
    stream->thread->add([=] { std::memmove(bytes_at(to), bytes_at(from), use.size); });
  } else {
    outcome = wait_for_writes(device, {host, use.size});
    const CopyKind kind = use.write ? CopyKind::kToDevice : CopyKind::kToHost;
    if (outcome.ok()) outcome = device.core.copy(stream->id, to, from, use.size, kind);
  }
  EBBTIDE_REQUIRE(ebbtide_unpin(pin));
  return report(device, outcome);
}

}  // namespace

Outcome follow(ebbtide_stream& stream, StreamPoint point) {
  if (!stream.device.is_host) return stream.device.core.order_after(stream.id, point);
  queue_wait(stream, point);
  return {};
}

}  // namespace ebbtide::c_api

using namespace ebbtide;
using namespace ebbtide::c_api;

ebbtide_status ebbtide_create_stream(ebbtide_device* device, ebbtide_stream** stream) {
  EBBTIDE_REQUIRE(enter(device, {stream}));
  auto made = std::make_unique<ebbtide_stream>(ebbtide_stream{*device});
  const Locked locked(device->lock);
  if (device->is_host) {
    EBBTIDE_REQUIRE(start_thread_of(*made));
    made->id = made->thread_id;
  } else {
    NativeStream handle = 0;
    EBBTIDE_REQUIRE(report(*device, device->core.create_stream(made->id)));
    EBBTIDE_REQUIRE(report(*device, device->core.handle_of(made->id, handle)));
    made->handle = bytes_at(handle);
  }
  return enrol(std::move(made), stream);
}

ebbtide_status ebbtide_wrap_stream(ebbtide_device* device, void* handle, ebbtide_stream** stream) {
  EBBTIDE_REQUIRE(enter(device, {stream}));
  if (device->is_host) {
    return fail(EBBTIDE_INVALID, "streams on " + device->name + " are threads, and take no handle");
  }
  const Locked locked(device->lock);
  if (std::ranges::count(device->streams, handle, &ebbtide_stream::handle) != 0) {
    return fail(EBBTIDE_INVALID, "that handle has an ebbtide_stream already; use that one");
  }
  auto made = std::make_unique<ebbtide_stream>(ebbtide_stream{.device = *device, .handle = handle});
  EBBTIDE_REQUIRE(report(*device, device->core.import_stream(address_of(handle), made->id)));
  return enrol(std::move(made), stream);
}

ebbtide_status ebbtide_destroy_stream(ebbtide_stream* stream) {
  EBBTIDE_REQUIRE(enter(stream));
  ebbtide_device& device = stream->device;
  ebbtide_event end{};
  ebbtide_status recorded = EBBTIDE_OK;
  {
    const Locked locked(device.lock);
    if (stream->pins != 0) return fail(EBBTIDE_INVALID, "the stream has pins; unpin them first");
    std::erase(device.streams, stream);
    recorded = record(*stream, end);  // closing waits only for the points that were given out
  }
  const std::unique_ptr<ebbtide_stream> ending(stream);
  if (!device.is_host) note_outcome(device, device.core.close_stream(stream->thread_id));
  EBBTIDE_REQUIRE(report(device, device.core.close_stream(stream->id)));
  return recorded;
}

void* ebbtide_stream_handle(const ebbtide_stream* stream) {
  return stream != nullptr ? stream->handle : nullptr;
}

ebbtide_status ebbtide_submit(ebbtide_stream* stream, void (*task)(void*), void* argument) {
  EBBTIDE_REQUIRE(enter(stream, {reinterpret_cast<const void*>(task)}));
  if (!stream->device.is_host) {
    return fail(EBBTIDE_INVALID,
                "streams on " + stream->device.name + " run kernels; launch them on its handle");
  }
  stream->thread->add([=] { task(argument); });
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_copy_to_device(ebbtide_stream* stream, ebbtide_buffer* to, size_t offset,
                                      const void* from, size_t size) {
  return copy(stream, {to, true, offset, size}, from);
}

ebbtide_status ebbtide_copy_to_host(ebbtide_stream* stream, void* to, ebbtide_buffer* from,
                                    size_t offset, size_t size) {
  return copy(stream, {from, false, offset, size}, to);
}

ebbtide_status ebbtide_record(ebbtide_stream* stream, ebbtide_event* event) {
  EBBTIDE_REQUIRE(enter(stream, {event}));
  const Locked locked(stream->device.lock);
  return record(*stream, *event);
}

ebbtide_status ebbtide_stream_wait(ebbtide_stream* stream, ebbtide_event event) {
  EBBTIDE_REQUIRE(enter(event.device, {stream}));
  ebbtide_device& device = *event.device;
  EBBTIDE_REQUIRE(check_owner(device, stream));
  if (work_of(event).stream == kNoStream) return EBBTIDE_OK;  // of a move that was waited for
  EBBTIDE_REQUIRE(report(device, follow(*stream, work_of(event))));
  // Coming in the middle of an unpin, this would make that pin outlast the hold on its blocks.
  const Locked locked(device.lock);
  EBBTIDE_REQUIRE(report(device, device.core.note_order(stream->id, work_of(event))));
  bool has_moved = false;
  EBBTIDE_REQUIRE(report(device, device.core.query(moves_of(event), has_moved)));
  if (has_moved) return EBBTIDE_OK;
  EBBTIDE_REQUIRE(start_thread_of(*stream));
  queue_wait(*stream, moves_of(event));
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_query_event(ebbtide_event event, bool* done) {
  EBBTIDE_REQUIRE(enter(event.device, {done}));
  ebbtide_device& device = *event.device;
  EBBTIDE_REQUIRE(report(device, device.core.query(work_of(event), *done)));
  if (*done) EBBTIDE_REQUIRE(report(device, device.core.query(moves_of(event), *done)));
  return *done ? report_queued_failure(device) : EBBTIDE_OK;
}

ebbtide_status ebbtide_wait_for_event(ebbtide_event event) {
  EBBTIDE_REQUIRE(enter(event.device));
  ebbtide_device& device = *event.device;
  EBBTIDE_REQUIRE(report(device, wait_for_all(device.core, {work_of(event), moves_of(event)})));
  return report_queued_failure(device);
}

ebbtide_status ebbtide_synchronize(ebbtide_device* device) {
  EBBTIDE_REQUIRE(enter(device));
  {
    const Locked locked(device->lock);
    ebbtide_event end{};
    for (ebbtide_stream* stream : device->streams) EBBTIDE_REQUIRE(record(*stream, end));
  }
  EBBTIDE_REQUIRE(report(*device, device->core.synchronize()));
  return report_queued_failure(*device);
}
