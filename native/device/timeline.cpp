#include "device/timeline.hpp"

namespace ebbtide {

void Timeline::open(Driver& driver, NativeStream handle, bool owned) {
  driver_ = &driver;
  handle_ = handle;
  owned_ = owned;
}

void Timeline::close() {
  markers_.clear();
  completed_ = recorded_ = promised_;
  if (owned_) driver_->destroy_stream(handle_);
  driver_ = nullptr;
}

Status Timeline::flush() {
  if (promised_ == recorded_) return {};
  // Some devices have few events, so those that have completed go back first.
  EBBTIDE_TRY(advance(recorded_));
  NativeEvent event = 0;
  EBBTIDE_TRY(driver_->record(handle_, event));
  markers_.push_back(std::make_shared<Marker>(*driver_, event, ++recorded_));
  return {};
}

Status Timeline::advance(std::uint64_t ticket) {
  while (completed_ < ticket && !markers_.empty()) {
    bool complete = false;
    EBBTIDE_TRY(driver_->query(markers_.front()->event, complete));
    if (!complete) break;
    markers_.pop_front();
    ++completed_;
  }
  return {};
}

bool Timeline::completed(std::uint64_t ticket) {
  std::shared_ptr<Marker> marker;
  return marker_for(ticket, marker).ok() && marker == nullptr;
}

Status Timeline::marker_for(std::uint64_t ticket, std::shared_ptr<Marker>& marker) {
  if (ticket > recorded_) EBBTIDE_TRY(flush());
  EBBTIDE_TRY(advance(ticket));
  const bool pending = ticket > completed_ && ticket <= recorded_;
  marker = pending ? markers_[ticket - completed_ - 1] : nullptr;
  return {};
}

}  // namespace ebbtide
