#include "bindings/device/lease.hpp"

#include <algorithm>
#include <cassert>
#include <new>

namespace ebbtide::bindings {

DeviceOwner::~DeviceOwner() {
  // A forked child leaks the device, because its locks may be held and its threads are gone.
  if (device->is_forked()) new (std::nothrow) std::shared_ptr<Device>(std::move(device));
}

void DeviceOwner::keep_alive(std::shared_ptr<void> object, StreamPoint until) {
  kept_.emplace_back(std::move(object), until);
  drop_finished();
}

void DeviceOwner::drop_finished() {
  // Destroying an object can run Python, which may call this again. So that waits until the end.
  std::vector<std::shared_ptr<void>> finished;
  std::vector<StreamId> busy;
  std::erase_if(kept_, [&](auto& entry) {
    const StreamPoint until = entry.second;
    if (std::ranges::count(busy, until.stream) != 0) return false;
    bool complete = false;
    if (device->query(until, complete).ok() && complete) {
      finished.push_back(entry.first);
      return true;
    }
    busy.push_back(until.stream);
    return false;
  });
}

Outcome DeviceOwner::end_leases() {
  drop_finished();
  closed = true;
  Outcome first_failure;
  std::vector<nb::object> memories;  // destroyed only after the walk, since that can run Python
  for (Lease* next = newest; next != nullptr;) {
    Lease& lease = *std::exchange(next, next->older);
    if (lease.users != 0) {
      // The user may be just another thread's call, so the caller's memory is updated now.
      if (lease.origin == Origin::kAdopted && lease.pinned_bytes == 0) {
        const Outcome written = device->write_back(lease.block);
        if (first_failure.ok() && written.refusal != Refusal::kInvalid) first_failure = written;
      }
      continue;
    }
    if (const Outcome ended = lease.end(); first_failure.ok()) first_failure = ended;
    if (lease.memory.is_valid()) memories.push_back(std::move(lease.memory));
    // A group's member keeps its backing, so that its replay can report writes that were not saved.
    if (lease.origin == Origin::kAdopted) memories.push_back(std::move(lease.backing));
  }
  return first_failure;
}

Lease* DeviceOwner::find(Address address) {
  if (!std::exchange(is_indexed_, true)) {
    for (Lease* lease = newest; lease != nullptr; lease = lease->older) index(*lease);
  }
  const auto after = by_address_.upper_bound(address);
  if (after == by_address_.begin()) return nullptr;
  Lease* lease = std::prev(after)->second;
  return address - lease->block.start < std::max<std::size_t>(lease->size, 1) ? lease : nullptr;
}

void DeviceOwner::index(Lease& lease) {
  if (is_indexed_ && lease.origin != Origin::kBorrowed) by_address_[lease.block.start] = &lease;
}

Lease::Lease(std::shared_ptr<DeviceOwner> device_owner, Origin origin, const Block& block,
             std::size_t size)
    : owner(std::move(device_owner)),
      origin(origin),
      stream(block.stream),
      block(block.range),
      size(size),
      serial(owner->device->pin_serial()),
      older(std::exchange(owner->newest, this)) {
  if (older != nullptr) older->newer = this;
  owner->index(*this);
}

Outcome Lease::end() {
  if (owner == nullptr) return {};
  Outcome outcome;
  if (origin == Origin::kAllocated) outcome = owner->device->free(block.start);
  if (origin == Origin::kAdopted) outcome = owner->device->free_adopted(block);
  detach();
  return outcome;
}

void Lease::detach() {
  assert(owner != nullptr);
  (newer != nullptr ? newer->older : owner->newest) = older;
  if (older != nullptr) older->newer = newer;
  if (owner->is_indexed_ && origin != Origin::kBorrowed) owner->by_address_.erase(block.start);
  owner.reset();
}

LeaseUse::~LeaseUse() {
  if (lease_ != nullptr && --lease_->users == 0 && lease_->owner->closed) {
    static_cast<void>(lease_->end());
  }
}

void Pin::add(const std::shared_ptr<Lease>& lease, Range part, Access access) {
  uses_.emplace_back(lease);
  requests_.push_back({lease->origin == Origin::kBorrowed ? Range{} : part, access});
}

std::vector<StreamPoint> Pin::earlier_owners_work() const {
  std::vector<StreamPoint> points;
  for (const LeaseUse& use : uses_) {
    // Only a stream's own blocks are handed out again before their last work is done.
    if (use->stream == kNoStream || use->stream == stream_) continue;
    std::ranges::copy(owner_->device->pins_on(use->block, use->serial), std::back_inserter(points));
  }
  return points;
}

std::size_t Pin::bytes() const {
  std::vector<Range> ranges;
  ranges.reserve(requests_.size());
  for (const PinRequest& request : requests_) ranges.push_back(request.range);
  std::ranges::sort(ranges, {}, &Range::start);
  std::size_t bytes = 0;
  Address end = 0;
  for (const Range& range : ranges) {
    bytes += Range::between(std::max(range.start, end), range.end()).size;
    end = std::max(end, range.end());
  }
  return bytes;
}

Outcome Pin::acquire() {
  assert(!acquired_);
  owner_->drop_finished();
  EBBTIDE_CHECK(without_gil([&] { return owner_->device->pin(requests_, WaitMode::kTry); }));
  acquired_ = true;
  for (std::size_t index = 0; index < uses_.size(); ++index) {
    uses_[index]->pinned_bytes += requests_[index].range.size;
  }
  return {};
}

// A pin can end in a destructor, where there is nobody to raise an exception to.
void Pin::report_unpin(Device& device, const LeaseUse& use, Range part) const {
  if (!nb::is_alive()) return;
  const nb::error_scope keeps_pending_exception;
  try {
    nb::object unsaved;
    sleep_if_exiting(
        [&] { unsaved = use->backing.attr("before_unpin")(part.start, part.size, stream_); });
    for (const nb::handle offset : unsaved) {
      if (std::size_t bytes = 0; nb::try_cast(offset, bytes)) {
        static_cast<void>(device.set_dirty(use->block.start + bytes, true));
      }
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(use->backing);
  }
}

void Pin::release() {
  const std::shared_ptr<DeviceOwner> owner = std::move(owner_);
  std::vector<LeaseUse> uses = std::move(uses_);
  if (!std::exchange(acquired_, false)) return;
  Device& device = *owner->device;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index]->reports_unpins) report_unpin(device, uses[index], requests_[index].range);
    uses[index]->pinned_bytes -= requests_[index].range.size;
  }
  StreamPoint point;
  if (stream_ != kNoStream && device.record(stream_, point).refusal == Refusal::kClosed) {
    // An imported stream outlives the device, and may have new work on these pages.
    static_cast<void>(without_gil([&] { return device.driver().wait_for_all_streams(); }));
  }
  // This also covers a stream that has been closed, and so has finished.
  if (point.stream == kNoStream) return device.unpin(requests_);

  device.unpin_after(requests_, point);
  for (LeaseUse& use : uses) {
    const bool is_held_by_pool =
        use->origin == Origin::kAllocated &&
        (use->stream == stream_ || device.record_use(use->block.start, point).ok());
    if (!is_held_by_pool) owner->keep_alive(std::make_shared<LeaseUse>(std::move(use)), point);
  }
}

}  // namespace ebbtide::bindings
