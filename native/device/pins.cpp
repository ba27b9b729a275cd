// Pins, those that streams end, and the calls that move or change what pages hold.
#include <algorithm>

#include "device/device.hpp"

namespace ebbtide {

Outcome Device::pin(std::span<const PinRequest> requests, Patience patience) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  add_holds(requests);
  Outcome outcome = held_pages_ > budget_pages_ ? Refusal::kOverBudget : Refusal::kNone;
  for (bool polled = false; outcome.ok();) {
    if (residency_->needs_io_threads()) start_io_threads();
    // Pages that only a finished stream pins are better reused than others offloaded.
    if (!polled && residency_->row().frame_bytes >= static_cast<std::int64_t>(budget() / 2)) poll();
    Status status;
    {
      const Unlocked unlocked(lock_);
      status = residency_->pin(requests, budget());
    }
    if (status.ok()) return {};
    const std::optional<StreamPoint> point = first_trailing_pin();
    const bool streams_can_help = point && status.failure == Failure::kSpillLimit;
    if (status.failure != Failure::kNoRoom && !streams_can_help) {
      outcome = status;
    } else if (!std::exchange(polled, true)) {
      poll();
    } else if (point) {
      outcome = patience == Patience::kWait ? await(*point, patience) : Refusal::kWouldWait;
    }
  }
  drop_holds(requests);
  return outcome;
}

void Device::unpin(std::span<const PinRequest> requests) {
  const Call call(*this);
  if (!call.entered().ok()) return;
  residency_->unpin(requests);
  drop_holds(requests);
}

void Device::unpin_after(std::span<const PinRequest> requests, StreamPoint point) {
  const Call call(*this);
  if (!call.entered().ok()) return;
  drop_holds(requests);
  trail(requests, point);
}

Outcome Device::extend_pin(std::span<const PinRequest> requests, StreamPoint point) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  {
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(residency_->pin(requests));
  }
  trail(requests, point);
  return {};
}

void Device::trail(std::span<const PinRequest> requests, StreamPoint point) {
  constexpr std::uint64_t kPinsBetweenPolls = 64;
  Timeline* timeline = find_stream(point.stream);
  if (timeline == nullptr) return residency_->unpin(requests);  // closed, and so complete
  // Threads may arrive out of order, and a later end is always safe.
  if (!timeline->pins.empty()) point.ticket = std::max(point.ticket, timeline->pins.back().ticket);
  const std::uint64_t serial = pin_serial() + 1;
  pin_serial_.store(serial, std::memory_order_relaxed);
  for (const PinRequest& request : requests) {
    timeline->pins.push_back({request.range, point.ticket, serial});
  }
  if (serial % kPinsBetweenPolls == 0) poll();
}

void Device::end_pins(Timeline& timeline) {
  while (!timeline.pins.empty() && timeline.completed(timeline.pins.front().ticket)) {
    const PinRequest request{timeline.pins.front().range, Access::kRead};
    residency_->unpin({&request, 1});
    timeline.pins.pop_front();
  }
}

// In this order, no block is released whose pins have completed and are not ended.
void Device::poll() {
  pool_->poll();
  for (Timeline& timeline : timelines_) end_pins(timeline);
}

std::optional<StreamPoint> Device::first_trailing_pin() const {
  std::optional<StreamPoint> first;
  std::uint64_t serial = UINT64_MAX;
  for (StreamId index = 0; index < timelines_.size(); ++index) {
    const std::deque<TrailingPin>& pins = timelines_[index].pins;
    if (pins.empty() || pins.front().serial > serial) continue;
    serial = pins.front().serial;
    first = {index + 1, pins.front().ticket};
  }
  return first;
}

std::optional<StreamPoint> Device::oldest_pin() {
  const Call call(*this);
  return call.entered().ok() ? first_trailing_pin() : std::nullopt;
}

std::vector<StreamPoint> Device::pins_on(Range range, std::uint64_t serial) {
  const Call call(*this);
  std::vector<StreamPoint> points;
  if (!call.entered().ok()) return points;
  for (StreamId index = 0; index < timelines_.size(); ++index) {
    end_pins(timelines_[index]);
    std::uint64_t ticket = 0;
    for (const TrailingPin& pin : timelines_[index].pins) {
      if (pin.serial > serial) break;
      if (!pin.range.overlap(range).empty()) ticket = pin.ticket;
    }
    if (ticket != 0) points.push_back({index + 1, ticket});
  }
  return points;
}

std::span<std::uint32_t> Device::holds_under(Range range) {
  if (range.empty()) return {};
  const int shift = std::countr_zero(page_size_);
  return {&holds_[(range.start - space_.start) >> shift],
          &holds_[(range.end() - 1 - space_.start) >> shift] + 1};
}

void Device::add_holds(std::span<const PinRequest> requests) {
  for (const PinRequest& request : requests) {
    for (std::uint32_t& holds : holds_under(request.range)) held_pages_ += holds++ == 0 ? 1 : 0;
  }
}

void Device::drop_holds(std::span<const PinRequest> requests) {
  for (const PinRequest& request : requests) {
    for (std::uint32_t& holds : holds_under(request.range)) held_pages_ -= --holds == 0 ? 1 : 0;
  }
}

Outcome Device::prefetch(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  poll();
  residency_->prefetch(range);
  if (residency_->needs_io_threads()) start_io_threads();
  return {};
}

Outcome Device::offload(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  poll();
  if (range.size > page_size_) start_io_threads();
  const Unlocked unlocked(lock_);
  return residency_->offload(range);
}

Outcome Device::write_back(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  poll();
  const Unlocked unlocked(lock_);
  const Status status = residency_->write_back(range);
  return status.failure == Failure::kNoRoom ? Outcome{Refusal::kInvalid} : status;
}

Outcome Device::set_dirty(Address address, bool dirty) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  const Unlocked unlocked(lock_);
  return residency_->set_dirty(address, dirty);
}

Outcome Device::resident_bytes(Range range, std::size_t& bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  bytes = residency_->resident_bytes(range);
  return {};
}

Outcome Device::zero(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  poll();
  const Unlocked unlocked(lock_);
  return residency_->zero(range);
}

// Under the lock throughout, so that nothing is allocated from a range while it is zeroed.
Outcome Device::zero_idle() {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  poll();
  Status status;
  pool_->for_each_free_range([&](const Extent& extent) {
    if (status.ok() && drained(extent.stream)) status = zero_unused(extent.range);
  });
  residency_->release_spare(SIZE_MAX);  // or the old bytes would come back with the frames
  return status.failure == Failure::kNoRoom ? Outcome{Refusal::kOverBudget} : status;
}

// A page that is shared with live blocks has to be brought in, and that within the budget.
Status Device::zero_unused(Range range) {
  for (Address start = round_down(range.start, page_size_); start < range.end();
       start += page_size_) {
    const PinRequest part{range.overlap({start, page_size_}), Access::kWrite};
    const bool shared = part.range.size != page_size_;
    if (shared) EBBTIDE_TRY(residency_->pin({&part, 1}, budget()));
    const Status status = residency_->zero(part.range);
    if (shared) residency_->unpin({&part, 1});
    EBBTIDE_TRY(status);
  }
  return {};
}

Outcome Device::trim(std::size_t& released_bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  poll();
  pool_->release_idle_slabs();
  const Unlocked unlocked(lock_);
  released_bytes = residency_->release_spare(SIZE_MAX);
  return {};
}

}  // namespace ebbtide
