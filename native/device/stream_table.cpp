#include "device/stream_table.hpp"

#include <algorithm>
#include <cassert>

namespace ebbtide {

std::optional<StreamId> StreamTable::id_of(NativeStream handle) const {
  StreamId stream = 1;
  for (const Timeline& timeline : timelines_) {
    if (timeline.is_open() && timeline.handle() == handle) return stream;
    ++stream;
  }
  return std::nullopt;
}

bool StreamTable::add(Driver& driver, NativeStream handle, bool owned, StreamId& stream) {
  stream = 1;
  while (find(stream) != nullptr) ++stream;
  if (stream == kMaxStreams) return false;
  if (stream > max_id()) timelines_.emplace_back();
  timelines_[stream - 1].open(driver, handle, owned);
  return true;
}

void StreamTable::add_pins(std::span<const PinRequest> requests, StreamPoint until) {
  assert(find(until.stream) != nullptr);
  std::deque<StreamPin>& pins = timelines_[until.stream - 1].pins;
  // Threads may arrive out of order. Ending a pin later is always safe, and keeps the queue sorted.
  if (!pins.empty()) until.ticket = std::max(until.ticket, pins.back().ticket);
  const std::uint64_t serial = pin_serial() + 1;
  pin_serial_.store(serial, std::memory_order_relaxed);
  for (const PinRequest& request : requests) pins.push_back({request.range, until.ticket, serial});
}

std::optional<StreamPoint> StreamTable::oldest_pin() const {
  std::optional<StreamPoint> oldest;
  std::uint64_t serial = UINT64_MAX;
  for (StreamId stream = 1; stream <= max_id(); ++stream) {
    const std::deque<StreamPin>& pins = timelines_[stream - 1].pins;
    if (pins.empty() || pins.front().serial > serial) continue;
    serial = pins.front().serial;
    oldest = {stream, pins.front().ticket};
  }
  return oldest;
}

std::vector<StreamPoint> StreamTable::pins_on(Range range, std::uint64_t max_serial) const {
  std::vector<StreamPoint> points;
  for (StreamId stream = 1; stream <= max_id(); ++stream) {
    std::uint64_t ticket = 0;
    for (const StreamPin& pin : timelines_[stream - 1].pins) {
      if (pin.serial > max_serial) break;
      if (!pin.range.overlap(range).empty()) ticket = pin.ticket;
    }
    if (ticket != 0) points.push_back({stream, ticket});
  }
  return points;
}

}  // namespace ebbtide
