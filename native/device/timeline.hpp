// One stream's progress: tickets for the pool, backed by the driver's events, and the pins that end
// when they complete. Guarded by the device's lock.
#pragma once

#include <deque>
#include <memory>

#include "backend/driver.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

// Shared, so that a thread can wait on it without the lock.
class Marker {
 public:
  Marker(Driver& driver, NativeEvent event, std::uint64_t ticket)
      : event(event), ticket(ticket), driver_(driver) {}
  Marker(const Marker&) = delete;
  Marker& operator=(const Marker&) = delete;
  ~Marker() { driver_.recycle(event); }

  const NativeEvent event;
  const std::uint64_t ticket;

 private:
  Driver& driver_;
};

struct TrailingPin {
  Range range;
  std::uint64_t ticket;
  std::uint64_t serial;  // among all of the device's
};

class Timeline {
 public:
  // Tickets go on from those of the stream that had this number before.
  void open(Driver& driver, NativeStream handle, bool owned);
  void close();
  bool is_open() const { return driver_ != nullptr; }
  NativeStream handle() const { return handle_; }

  // A ticket for the work queued so far. Its event is recorded by flush(), or when first needed.
  std::uint64_t promise() { return promised_ = recorded_ + 1; }
  // A ticket for all that the device must wait for. Somebody else's stream may be gone once its
  // promises are kept, so no new one is made for it.
  std::uint64_t last() { return owned_ ? promise() : promised_; }
  Status flush();
  // Never blocks. A failure of the driver counts as not yet.
  bool completed(std::uint64_t ticket);
  // Null if the ticket has completed.
  Status marker_for(std::uint64_t ticket, std::shared_ptr<Marker>& marker);

  std::deque<TrailingPin> pins;  // in ticket order
  std::size_t waiters = 0;       // threads that use a marker or the handle without the lock
  bool closing = false;          // takes no more work

 private:
  Status advance(std::uint64_t ticket);

  Driver* driver_ = nullptr;
  NativeStream handle_ = 0;
  bool owned_ = false;
  std::uint64_t promised_ = 0;
  std::uint64_t recorded_ = 0;
  std::uint64_t completed_ = 0;
  std::deque<std::shared_ptr<Marker>> markers_;  // one for each ticket in (completed_, recorded_]
};

}  // namespace ebbtide
