// The calls that move or change what pages hold.
#include "device/device.hpp"

namespace ebbtide {
namespace {

Outcome refusal_if_pinned(Status status) {
  return status.failure == Failure::kNoRoom ? Outcome{Refusal::kInvalid} : status;
}

}  // namespace

void Device::want_parts(Range range) {
  for (Part* part : shared_pages_.split(range).parts) part->is_wanted = true;
}

Outcome Device::prefetch(Range range) {
  if (const Call call(*this); call.check_open().ok()) want_parts(range);
  return load_soon(range);
}

Outcome Device::load(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  // Loading more than the budget would only push the first pages out again.
  range = range.overlap({round_down(range.start, page_size_), budget()});
  want_parts(range);
  if (range.size > page_size_) start_io_threads();
  const Unlocked unlocked(lock_);
  return residency_->load(range, budget());
}

Outcome Device::offload(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  if (range.size > page_size_) start_io_threads();
  const SplitRange split = shared_pages_.split(range);
  const Unlocked unlocked(lock_);
  for (Part* part : split.parts) EBBTIDE_CHECK(part->page.offload(*part));
  return residency_->offload(split.rest);
}

Outcome Device::write_back(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  poll();
  return refusal_if_pinned(write_back_split(shared_pages_.split(range)));
}

// Releases the lock meanwhile. It saves all that it can, and returns the last failure.
Status Device::write_back_split(const SplitRange& split) {
  const Unlocked unlocked(lock_);
  Status status = residency_->write_back(split.rest);
  for (Part* part : split.parts) {
    if (const Status written = part->page.write_back(*part); !written.ok()) status = written;
  }
  return status;
}

Outcome Device::save(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  const Unlocked unlocked(lock_);
  return refusal_if_pinned(residency_->save(range));
}

std::optional<bool> Device::is_dirty_if_pinned(Address address) {
  const Call call(*this);
  if (!call.check_not_forked().ok()) return std::nullopt;
  const Part* part = shared_pages_.part_at(address);
  if (part == nullptr) return residency_->is_dirty_if_pinned(address);
  return part->pins != 0 ? std::optional(part->is_dirty.load()) : std::nullopt;
}

Outcome Device::set_dirty(Address address, bool dirty) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  Part* part = shared_pages_.part_at(address);
  const Unlocked unlocked(lock_);
  return part != nullptr ? part->page.set_dirty(*part, dirty)
                         : residency_->set_dirty(address, dirty);
}

Outcome Device::resident_bytes(Range range, std::size_t& bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  const SplitRange split = shared_pages_.split(range);
  bytes = residency_->resident_bytes(split.rest);
  for (const Part* part : split.parts) {
    if (part->is_wanted) bytes += residency_->resident_bytes(range.overlap(part->place));
  }
  return {};
}

Outcome Device::zero(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  const Unlocked unlocked(lock_);
  return residency_->zero(range);
}

// The lock is held throughout, so that nothing is allocated from a range while it is zeroed.
Outcome Device::zero_idle() {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  Status status;
  pool_->for_each_free_range([&](const Extent& extent) {
    if (status.ok() && drained(extent.stream)) status = zero_unused(extent.range);
  });
  residency_->release_spare(SIZE_MAX);  // otherwise reused frames would show the old bytes
  return status.failure == Failure::kNoRoom ? Outcome{Refusal::kOverBudget} : status;
}

// A page that also holds live blocks has to be pinned to be zeroed, and that within the budget.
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
  EBBTIDE_CHECK(call.check_open());
  poll();
  pool_->release_idle_slabs();
  const Unlocked unlocked(lock_);
  released_bytes = residency_->release_spare(SIZE_MAX) + staging_.trim();
  return {};
}

}  // namespace ebbtide
