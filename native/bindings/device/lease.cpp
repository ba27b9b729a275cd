#include "bindings/device/lease.hpp"

#include <algorithm>
#include <new>

namespace ebbtide::bindings {

Tenancy::~Tenancy() {
  // In a fork its locks may be held, and its threads are gone.
  if (device->is_forked()) new (std::nothrow) std::shared_ptr<Device>(std::move(device));
}

void Tenancy::keep(std::shared_ptr<void> thing, StreamPoint until) {
  kept_.emplace_back(std::move(thing), until);
  drop_finished();
}

void Tenancy::drop_finished() {
  // Dropping a thing can run Python, which may come back here.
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

Outcome Tenancy::end_leases() {
  drop_finished();
  closed = true;
  Outcome first_failure;
  std::vector<nb::object> memories;  // dropped once the list is no longer walked
  for (Lease* next = newest; next != nullptr;) {
    Lease& lease = *std::exchange(next, next->older);
    if (lease.users != 0) {
      // Its user may be only a call in another thread, for which the home must not wait.
      if (lease.origin == Origin::kAdopted && lease.pinned_bytes == 0) {
        const Outcome written = device->write_back(lease.block);
        if (first_failure.ok() && written.refusal != Refusal::kInvalid) first_failure = written;
      }
      continue;
    }
    if (const Outcome ended = lease.end(); first_failure.ok()) first_failure = ended;
    if (lease.memory.is_valid()) memories.push_back(std::move(lease.memory));
    // A group's member keeps its home, so that its replay can tell of writes that were not saved.
    if (lease.origin == Origin::kAdopted) memories.push_back(std::move(lease.home));
  }
  return first_failure;
}

Lease::Lease(std::shared_ptr<Tenancy> owner, Origin origin, const Block& block, std::size_t size)
    : tenancy(std::move(owner)),
      origin(origin),
      stream(block.stream),
      block(block.range),
      size(size),
      serial(tenancy->device->pin_serial()),
      older(std::exchange(tenancy->newest, this)) {
  if (older != nullptr) older->newer = this;
}

Outcome Lease::end() {
  if (tenancy == nullptr) return {};
  Outcome outcome;
  if (origin == Origin::kAllocated) outcome = tenancy->device->free(block.start);
  if (origin == Origin::kAdopted) outcome = tenancy->device->free_adopted(block);
  forget();
  return outcome;
}

void Lease::forget() {
  (newer != nullptr ? newer->older : tenancy->newest) = older;
  if (older != nullptr) older->newer = newer;
  tenancy.reset();
}

Use::~Use() {
  if (lease_ != nullptr && --lease_->users == 0 && lease_->tenancy->closed) {
    static_cast<void>(lease_->end());
  }
}

void Pin::add(const std::shared_ptr<Lease>& lease, Range part, Access access) {
  uses_.emplace_back(lease);
  requests_.push_back({lease->origin == Origin::kBorrowed ? Range{} : part, access});
}

std::vector<StreamPoint> Pin::hazards() const {
  std::vector<StreamPoint> points;
  for (const Use& use : uses_) {
    // Only a stream's own blocks are handed out again before their last work is done.
    if (use->stream == kNoStream || use->stream == stream_) continue;
    std::ranges::copy(tenancy_->device->pins_on(use->block, use->serial),
                      std::back_inserter(points));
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
  tenancy_->drop_finished();
  EBBTIDE_CHECK(without_gil([&] { return tenancy_->device->pin(requests_, Patience::kNone); }));
  acquired_ = true;
  for (std::size_t index = 0; index < uses_.size(); ++index) {
    uses_[index]->pinned_bytes += requests_[index].range.size;
  }
  return {};
}

// A pin can end in a destructor, where there is nobody to raise an exception to.
void Pin::report_unpin(Device& device, const Use& use, Range part) const {
  if (!nb::is_alive()) return;
  const nb::error_scope keeps_pending_exception;
  try {
    nb::object unsaved;
    minding_exit([&] { unsaved = use->home.attr("before_unpin")(part.start, part.size, stream_); });
    for (const nb::handle offset : unsaved) {
      static_cast<void>(device.set_dirty(use->block.start + nb::cast<std::size_t>(offset), true));
    }
  } catch (nb::python_error& error) {
    error.discard_as_unraisable(use->home);
  }
}

void Pin::release() {
  const std::shared_ptr<Tenancy> tenancy = std::move(tenancy_);
  std::vector<Use> uses = std::move(uses_);
  if (!std::exchange(acquired_, false)) return;
  Device& device = *tenancy->device;
  for (std::size_t index = 0; index < uses.size(); ++index) {
    if (uses[index]->reports_unpins) report_unpin(device, uses[index], requests_[index].range);
    uses[index]->pinned_bytes -= requests_[index].range.size;
  }
  StreamPoint point;
  if (stream_ != kNoStream && device.record(stream_, point).refusal == Refusal::kClosed) {
    // Somebody else's stream outlives the device, and may have new work on these pages.
    static_cast<void>(without_gil([&] { return device.driver().wait_for_all_streams(); }));
  }
  if (point.stream == kNoStream) return device.unpin(requests_);  // or closed, and so finished

  device.unpin_after(requests_, point);
  for (Use& use : uses) {
    const bool pool_holds_it =
        use->origin == Origin::kAllocated &&
        (use->stream == stream_ || device.record_use(use->block.start, point).ok());
    if (!pool_holds_it) tenancy->keep(std::make_shared<Use>(std::move(use)), point);
  }
}

}  // namespace ebbtide::bindings
