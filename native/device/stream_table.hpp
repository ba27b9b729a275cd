// A device's streams by number, and their stream pins. The device's lock guards all of it, except
// that pin_serial() needs no lock. That lock comes before the residency lock and the driver's.
#pragma once

#include <atomic>
#include <optional>
#include <vector>

#include "device/timeline.hpp"
#include "pool/types.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

class StreamTable {
 public:
  // Every stream's number is from 1 to this.
  StreamId max_id() const { return static_cast<StreamId>(timelines_.size()); }
  // Returns null if the stream is closed. A timeline never moves, but is reused with its number.
  Timeline* find(StreamId stream) {
    const bool is_open = stream - 1 < timelines_.size() && timelines_[stream - 1].is_open();
    return is_open ? &timelines_[stream - 1] : nullptr;
  }
  // These include closed streams, which may have pins left to end.
  std::deque<Timeline>& timelines() { return timelines_; }
  std::optional<StreamId> id_of(NativeStream handle) const;
  // Gives the stream the lowest unused number. Returns false if there is none.
  [[nodiscard]] bool add(Driver& driver, NativeStream handle, bool owned, StreamId& stream);

  // Takes over pins that the residency engine already has. The stream must be open.
  void add_pins(std::span<const PinRequest> requests, StreamPoint until);
  // Each call of add_pins() gives its pins the next serial number. This is the latest.
  std::uint64_t pin_serial() const { return pin_serial_.load(std::memory_order_relaxed); }
  std::optional<StreamPoint> oldest_pin() const;
  std::vector<StreamPoint> pins_on(Range range, std::uint64_t max_serial) const;

 private:
  std::deque<Timeline> timelines_;  // stream n is at n - 1
  std::atomic<std::uint64_t> pin_serial_{0};
};

}  // namespace ebbtide
