// One stream's progress. Each ticket is backed by one of the driver's events, and stream pins end
// when their ticket completes. The device's lock guards all of it.
#pragma once

#include <deque>
#include <memory>

#include "backend/driver.hpp"

namespace ebbtide {

// Owns one of the driver's events. It is shared, so that a thread can wait on it without the lock.
class RecordedEvent {
 public:
  RecordedEvent(Driver& driver, NativeEvent native) : native(native), driver_(driver) {}
  RecordedEvent(const RecordedEvent&) = delete;
  RecordedEvent& operator=(const RecordedEvent&) = delete;
  ~RecordedEvent() { driver_.recycle(native); }

  const NativeEvent native;

 private:
  Driver& driver_;
};

struct StreamPin {
  Range range;
  std::uint64_t ticket;
  std::uint64_t serial;  // its order among the stream pins of the whole device
};

class Timeline {
 public:
  // Tickets continue from the last stream that had this number, so its points stay complete.
  void open(Driver& driver, NativeStream handle, bool owned);
  void close();
  bool is_open() const { return driver_ != nullptr; }
  Driver& driver() const { return *driver_; }
  NativeStream handle() const { return handle_; }

  // Returns a ticket for the work queued so far. Its event is recorded by flush(), or when needed.
  std::uint64_t issue_ticket() { return issued_ = recorded_ + 1; }
  // Returns a ticket for all that the device must wait for. An imported stream may be destroyed
  // once its tickets have completed, so no new ticket is issued for it.
  std::uint64_t final_ticket() { return owned_ ? issue_ticket() : issued_; }
  Status flush();
  // This never blocks. If the driver fails, the ticket counts as not completed.
  bool completed(std::uint64_t ticket);
  // Sets `event` to null if the ticket has completed.
  Status pending_event(std::uint64_t ticket, std::shared_ptr<RecordedEvent>& event);

  std::deque<StreamPin> pins;  // in ticket order
  std::size_t users = 0;       // threads that use an event or the handle without the lock
  bool closing = false;        // takes no more work

 private:
  // Recycles the events that have completed, up to this ticket.
  Status advance(std::uint64_t ticket);

  Driver* driver_ = nullptr;
  NativeStream handle_ = 0;
  bool owned_ = false;
  // The highest ticket that was given out, that has an event, and that is known to be complete.
  std::uint64_t issued_ = 0;
  std::uint64_t recorded_ = 0;
  std::uint64_t completed_ = 0;
  // There is one for each ticket in (completed_, recorded_].
  std::deque<std::shared_ptr<RecordedEvent>> events_;
};

}  // namespace ebbtide
