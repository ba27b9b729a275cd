#include "device/timeline.hpp"

#include <cassert>

namespace ebbtide {

void Timeline::open(Driver& driver, NativeStream handle, bool owned) {
  assert(!is_open());
  closing = false;
  driver_ = &driver;
  handle_ = handle;
  owned_ = owned;
}

void Timeline::close() {
  assert(is_open() && users == 0);
  events_.clear();
  completed_ = recorded_ = issued_;
  if (owned_) driver_->destroy_stream(handle_);
  driver_ = nullptr;
}

Status Timeline::flush() {
  if (issued_ == recorded_) return {};
  // Some devices have few events, so those that have completed are recycled first.
  EBBTIDE_TRY(advance(recorded_));
  NativeEvent event = 0;
  EBBTIDE_TRY(driver_->record(handle_, event));
  events_.push_back(std::make_shared<RecordedEvent>(*driver_, event));
  ++recorded_;
  return {};
}

Status Timeline::advance(std::uint64_t ticket) {
  while (completed_ < ticket && !events_.empty()) {
    bool complete = false;
    EBBTIDE_TRY(driver_->query(events_.front()->native, complete));
    if (!complete) break;
    events_.pop_front();
    ++completed_;
  }
  return {};
}

bool Timeline::completed(std::uint64_t ticket) {
  std::shared_ptr<RecordedEvent> event;
  return pending_event(ticket, event).ok() && event == nullptr;
}

Status Timeline::pending_event(std::uint64_t ticket, std::shared_ptr<RecordedEvent>& event) {
  if (ticket > recorded_) EBBTIDE_TRY(flush());
  EBBTIDE_TRY(advance(ticket));
  const bool pending = ticket > completed_ && ticket <= recorded_;
  event = pending ? events_[ticket - completed_ - 1] : nullptr;
  return {};
}

}  // namespace ebbtide
