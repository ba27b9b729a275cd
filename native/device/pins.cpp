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
    Status status;
    {
      const Unlocked unlocked(lock_);
      status = residency_->pin(requests, budget());
    }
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

void Device::unpin(std::span<const PinRequest> requests) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return;
  residency_->unpin(requests);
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
  {
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(residency_->pin(requests));
  }
  leave_to_stream(requests, point);
  return {};
}

void Device::leave_to_stream(std::span<const PinRequest> requests, StreamPoint until) {
  constexpr std::uint64_t kPinsBetweenPolls = 64;
  // A stream that has been closed has finished its work.
  if (streams_.find(until.stream) == nullptr) return residency_->unpin(requests);
  streams_.add_pins(requests, until);
  if (streams_.pin_serial() % kPinsBetweenPolls == 0) poll();
}

// The pool goes first, so that the completed pins of every block it releases are ended here too.
void Device::poll() {
  pool_->poll();
  streams_.end_completed_pins(*residency_);
}

std::optional<StreamPoint> Device::oldest_pin() {
  const Call call(*this);
  return call.check_not_forked().ok() ? streams_.oldest_pin() : std::nullopt;
}

std::vector<StreamPoint> Device::pins_on(Range range, std::uint64_t max_serial) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return {};
  streams_.end_completed_pins(*residency_);
  return streams_.pins_on(range, max_serial);
}

}  // namespace ebbtide
