// Pinning and unpinning.
#include <utility>

#include "device/device.hpp"

namespace ebbtide {

Outcome Device::pin(std::span<const PinRequest> requests, WaitMode mode) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  caller_pins_.add(requests);
  Outcome outcome = caller_pins_.pages() > budget_pages_ ? Refusal::kOverBudget : Refusal::kNone;
  for (bool polled = false; outcome.ok();) {
    if (residency_->needs_io_threads()) start_io_threads();
    // Reusing the pages that only finished work still pins is better than offloading others.
    if (!polled && residency_->row().frame_bytes >= static_cast<std::int64_t>(budget() / 2)) poll();
    const Status status = pin_pages(requests, budget());
    if (status.ok()) return {};
    const std::optional<StreamPoint> point = streams_.oldest_pin();
    const bool streams_can_help = point && status.failure == Failure::kSpillLimit;
    if (status.failure != Failure::kNoRoom && !streams_can_help) {
      outcome = status;
    } else if (!std::exchange(polled, true)) {
      poll();
    } else if (point) {
      outcome = mode == WaitMode::kBlock ? wait_for_point(*point, mode) : Refusal::kWouldWait;
    }
  }
  caller_pins_.remove(requests);
  return outcome;
}

// Releases the lock meanwhile.
Status Device::pin_pages(std::span<const PinRequest> requests, std::size_t limit) {
  const auto parts = shared_pages_.add_pins(requests);
  Status status;
  {
    const Unlocked unlocked(lock_);
    status = residency_->pin(requests, limit);
    for (auto each = parts.begin(); each != parts.end() && status.ok(); ++each) {
      status = each->first->page.open(*each->first, each->second);
      if (!status.ok()) residency_->unpin(requests);
    }
  }
  if (!status.ok()) shared_pages_.remove_pins(requests);
  return status;
}

void Device::unpin_pages(std::span<const PinRequest> requests) {
  residency_->unpin(requests);
  shared_pages_.remove_pins(requests);
}

void Device::unpin(std::span<const PinRequest> requests) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return;
  unpin_pages(requests);
  caller_pins_.remove(requests);
}

void Device::unpin_after(std::span<const PinRequest> requests, StreamPoint point) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return;
  caller_pins_.remove(requests);
  leave_to_stream(requests, point);
}

Outcome Device::extend_pin(std::span<const PinRequest> requests, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  EBBTIDE_CHECK(pin_pages(requests, SIZE_MAX));
  leave_to_stream(requests, point);
  return {};
}

void Device::leave_to_stream(std::span<const PinRequest> requests, StreamPoint until) {
  constexpr std::uint64_t kPinsBetweenPolls = 64;
  // A stream that has been closed has finished its work.
  if (streams_.find(until.stream) == nullptr) return unpin_pages(requests);
  streams_.add_pins(requests, until);
  if (streams_.pin_serial() % kPinsBetweenPolls == 0) poll();
}

void Device::end_completed_pins(Timeline& timeline) {
  for (auto& pins = timeline.pins; !pins.empty() && timeline.completed(pins.front().ticket);) {
    const PinRequest request{pins.front().range, Access::kRead};
    unpin_pages({&request, 1});
    pins.pop_front();
  }
}

// The pool goes first, so that the completed pins of every block it releases are ended here too.
void Device::poll() {
  pool_->poll();
  for (Timeline& timeline : streams_.timelines()) end_completed_pins(timeline);
}

std::optional<StreamPoint> Device::oldest_pin() {
  const Call call(*this);
  return call.check_not_forked().ok() ? streams_.oldest_pin() : std::nullopt;
}

std::vector<StreamPoint> Device::pins_on(Range range, std::uint64_t max_serial) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return {};
  for (Timeline& timeline : streams_.timelines()) end_completed_pins(timeline);
  return streams_.pins_on(range, max_serial);
}

}  // namespace ebbtide
