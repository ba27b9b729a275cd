// Buffers and their pins.
#include "c_api/handles.hpp"

using namespace ebbtide;
using namespace ebbtide::c_api;

namespace {

ebbtide_buffer* enrol(ebbtide_buffer* buffer) {
  const Locked locked(buffer->device.lock);
  buffer->device.buffers.insert(buffer);
  return buffer;
}

ebbtide_status add_use(ebbtide_pin& pin, const ebbtide_use& use) {
  EBBTIDE_REQUIRE(enter(use.buffer));
  const ebbtide_buffer& buffer = *use.buffer;
  if (&buffer.device != &pin.device) {
    return fail(EBBTIDE_INVALID, "the buffer belongs to another device");
  }
  if (use.write && !buffer.is_writable) {
    return fail(EBBTIDE_INVALID, "the buffer is over read-only memory; pin it for reading");
  }
  if (use.offset > buffer.size || use.size > buffer.size - use.offset) {
    return fail(EBBTIDE_INVALID, "cannot use " + std::to_string(use.size) + " bytes at " +
                                     std::to_string(use.offset) + ": the buffer has " +
                                     std::to_string(buffer.size));
  }
  const std::size_t size = use.size != 0 ? use.size : buffer.size - use.offset;
  const Range padded{buffer.block.range.start + use.offset, size + pin.device.core.padding()};
  pin.buffers.push_back(use.buffer);
  pin.requests.push_back(
      {buffer.block.range.overlap(padded), use.write ? Access::kWrite : Access::kRead});
  return EBBTIDE_OK;
}

Outcome follow_earlier_work(ebbtide_buffer& buffer, ebbtide_stream* stream) {
  Device& device = buffer.device.core;
  // Otherwise the caller's memory would get this pin's writes too, or miss the earlier ones.
  if (buffer.adopted_memory) return wait_for_writes(buffer.device, *buffer.adopted_memory);
  // Only a stream's own blocks are handed out again before their last work is done.
  const StreamId owner = buffer.block.stream;
  if (owner == kNoStream || (stream != nullptr && stream->id == owner)) return {};
  for (const StreamPoint point : device.pins_on(buffer.block.range, buffer.serial)) {
    EBBTIDE_CHECK(stream != nullptr ? follow(*stream, point) : device.wait(point));
  }
  return {};
}

// This needs the lock.
Outcome leave_to_stream(ebbtide_pin& pin) {
  Device& device = pin.device.core;
  StreamPoint point;
  Outcome outcome = device.record(pin.stream->id, point);  // a failure still gives a point
  device.unpin_after(pin.requests, point);
  for (const ebbtide_buffer* buffer : pin.buffers) {
    if (buffer->adopted_memory || buffer->block.stream == point.stream) continue;
    if (const Outcome held = device.record_use(buffer->block.range.start, point); !held.ok()) {
      outcome = held;
    }
  }
  return outcome;
}

}  // namespace

ebbtide_status ebbtide_allocate(ebbtide_device* device, size_t size, ebbtide_stream* stream,
                                ebbtide_buffer** buffer) {
  EBBTIDE_REQUIRE(enter(device, {buffer}));
  EBBTIDE_REQUIRE(check_owner(*device, stream));
  Block block;
  const Request request{.size = size, .stream = stream != nullptr ? stream->id : kNoStream};
  EBBTIDE_REQUIRE(report(*device, device->core.allocate(request, block), size));
  *buffer = enrol(new ebbtide_buffer{*device, block, size, std::nullopt, true});
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_adopt(ebbtide_device* device, void* memory, size_t size, bool writable,
                             ebbtide_buffer** buffer) {
  EBBTIDE_REQUIRE(enter(device, {memory, buffer}));
  Block block;
  const Range adopted{address_of(memory), size};
  EBBTIDE_REQUIRE(report(*device, device->core.adopt(bytes_at(adopted.start), size, block), size));
  *buffer = enrol(new ebbtide_buffer{*device, block, size, adopted, writable});
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_free(ebbtide_buffer* buffer) {
  EBBTIDE_REQUIRE(enter(buffer));
  ebbtide_device& device = buffer->device;
  std::vector<StreamPoint> unfinished;
  {
    const Locked locked(device.lock);
    if (buffer->pins != 0) return fail(EBBTIDE_INVALID, "the buffer is pinned; unpin it first");
    device.buffers.erase(buffer);
    if (buffer->adopted_memory) unfinished = unfinished_work(*buffer);
  }
  const std::unique_ptr<ebbtide_buffer> ending(buffer);
  const Range block = buffer->block.range;
  if (!buffer->adopted_memory) return report(device, device.core.free(block.start));
  EBBTIDE_REQUIRE(report(device, wait_for_all(device.core, unfinished)));
  return report(device, device.core.free_adopted(block));
}

void* ebbtide_address(const ebbtide_buffer* buffer) {
  return buffer != nullptr ? bytes_at(buffer->block.range.start) : nullptr;
}

size_t ebbtide_size(const ebbtide_buffer* buffer) { return buffer != nullptr ? buffer->size : 0; }

ebbtide_status ebbtide_pin_buffers(ebbtide_device* device, const ebbtide_use* uses, size_t count,
                                   ebbtide_stream* stream, ebbtide_pin** pin) {
  EBBTIDE_REQUIRE(count != 0 ? enter(device, {uses, pin}) : enter(device, {pin}));
  EBBTIDE_REQUIRE(check_owner(*device, stream));
  auto made = std::make_unique<ebbtide_pin>(ebbtide_pin{*device, stream});
  for (const ebbtide_use& use : std::span(uses, count)) EBBTIDE_REQUIRE(add_use(*made, use));
  for (ebbtide_buffer* buffer : made->buffers) {
    EBBTIDE_REQUIRE(report(*device, follow_earlier_work(*buffer, stream)));
  }
  std::size_t bytes = 0;
  for (const PinRequest& request : made->requests) bytes += request.range.size;
  EBBTIDE_REQUIRE(report(*device, device->core.pin(made->requests), bytes));
  const Locked locked(device->lock);
  for (ebbtide_buffer* buffer : made->buffers) ++buffer->pins;
  if (stream != nullptr) ++stream->pins;
  *pin = made.release();
  device->pins.insert(*pin);
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_unpin(ebbtide_pin* pin) {
  EBBTIDE_REQUIRE(enter(pin));
  const std::unique_ptr<ebbtide_pin> ending(pin);
  ebbtide_device& device = pin->device;
  const Locked locked(device.lock);
  device.pins.erase(pin);
  for (ebbtide_buffer* buffer : pin->buffers) --buffer->pins;
  if (pin->stream == nullptr) {
    device.core.unpin(pin->requests);
    return EBBTIDE_OK;
  }
  --pin->stream->pins;
  return report(device, leave_to_stream(*pin));
}
