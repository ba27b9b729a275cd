// Loading, offloading and saving buffers, at once or in a stream's order.
#include "c_api/handles.hpp"

namespace ebbtide::c_api {

std::vector<StreamPoint> unfinished_work(ebbtide_buffer& buffer) {
  std::vector<StreamPoint> points = buffer.device.core.pins_on(buffer.block.range, UINT64_MAX);
  points.push_back(buffer.last_move);
  return points;
}

Outcome wait_for_all(Device& device, const std::vector<StreamPoint>& points) {
  for (const StreamPoint point : points) EBBTIDE_CHECK(device.wait(point));
  return {};
}

Outcome wait_for_writes(ebbtide_device& device, Range memory) {
  std::vector<StreamPoint> ends;
  {
    const Locked locked(device.lock);
    for (const auto& [written, end] : device.expected_writes) {
      if (!written.overlap(memory).empty()) ends.push_back(end);
    }
  }
  return wait_for_all(device.core, ends);
}

namespace {

enum class Move : std::uint8_t { kLoad, kOffload, kWriteBack };

// Returns a call that does not depend on the buffer's handle, which may be freed before it runs.
auto plan(const ebbtide_buffer& buffer, Move move, std::vector<StreamPoint> earlier_work) {
  return [&device = buffer.device.core, range = Range{buffer.block.range.start, buffer.size},
          is_adopted = buffer.adopted_memory.has_value(), move,
          earlier_work = std::move(earlier_work)]() -> Outcome {
    EBBTIDE_CHECK(wait_for_all(device, earlier_work));
    if (move == Move::kLoad) return device.load(range);
    if (move == Move::kOffload) return device.offload(range);
    if (is_adopted) return device.write_back(range);
    // A page that a neighbour or later work has pinned is about to change, so it is left.
    const Outcome saved = device.save(range);
    return saved.refusal == Refusal::kInvalid ? Outcome{} : saved;
  };
}

// This needs the lock.
void expect_write(ebbtide_device& device, Range memory, StreamPoint end) {
  std::erase_if(device.expected_writes, [&](const auto& expected) {
    bool has_ended = false;
    return device.core.query(expected.second, has_ended).ok() && has_ended;
  });
  device.expected_writes.emplace_back(memory, end);
}

// This needs the lock.
ebbtide_status queue(ebbtide_buffer& buffer, Move move, ebbtide_stream& stream) {
  ebbtide_device& device = buffer.device;
  EBBTIDE_REQUIRE(start_thread_of(stream));
  std::vector<StreamPoint> earlier_work = unfinished_work(buffer);
  EBBTIDE_REQUIRE(report(device, device.core.record(stream.id, earlier_work.emplace_back())));
  stream.thread->add([&device, run = plan(buffer, move, std::move(earlier_work))] {
    note_outcome(device, run());
  });
  EBBTIDE_REQUIRE(report(device, device.core.record(stream.thread_id, buffer.last_move)));
  if (!buffer.adopted_memory) {
    return report(device, device.core.record_use(buffer.block.range.start, buffer.last_move));
  }
  if (move != Move::kLoad) expect_write(device, *buffer.adopted_memory, buffer.last_move);
  return EBBTIDE_OK;
}

ebbtide_status start(ebbtide_buffer* buffer, Move move, ebbtide_stream* stream,
                     ebbtide_event* event) {
  EBBTIDE_REQUIRE(enter(buffer));
  ebbtide_device& device = buffer->device;
  EBBTIDE_REQUIRE(check_owner(device, stream));
  std::vector<StreamPoint> earlier_work;
  {
    const Locked locked(device.lock);
    if (move != Move::kLoad && buffer->pins != 0) {
      return fail(EBBTIDE_INVALID, "the buffer is pinned; unpin it first");
    }
    if (stream != nullptr) {
      EBBTIDE_REQUIRE(queue(*buffer, move, *stream));
    } else {
      earlier_work = unfinished_work(*buffer);
    }
  }
  if (stream != nullptr) return event != nullptr ? ebbtide_record(stream, event) : EBBTIDE_OK;
  if (event != nullptr) *event = {&device, {}};
  return report(device, plan(*buffer, move, std::move(earlier_work))());
}

}  // namespace
}  // namespace ebbtide::c_api

using ebbtide::c_api::Move, ebbtide::c_api::start;

ebbtide_status ebbtide_load(ebbtide_buffer* buffer, ebbtide_stream* stream, ebbtide_event* event) {
  return start(buffer, Move::kLoad, stream, event);
}

ebbtide_status ebbtide_offload(ebbtide_buffer* buffer, ebbtide_stream* stream,
                               ebbtide_event* event) {
  return start(buffer, Move::kOffload, stream, event);
}

ebbtide_status ebbtide_write_back(ebbtide_buffer* buffer, ebbtide_stream* stream,
                                  ebbtide_event* event) {
  return start(buffer, Move::kWriteBack, stream, event);
}
