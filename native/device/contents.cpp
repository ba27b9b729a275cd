// The calls that move or change what pages hold.
#include "device/device.hpp"

namespace ebbtide {

Outcome Device::prefetch(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  residency_->prefetch(range);
  if (residency_->needs_io_threads()) start_io_threads();
  return {};
}

Outcome Device::offload(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  if (range.size > page_size_) start_io_threads();
  const Unlocked unlocked(lock_);
  return residency_->offload(range);
}

Outcome Device::write_back(Range range) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  poll();
  const Unlocked unlocked(lock_);
  const Status status = residency_->write_back(range);
  return status.failure == Failure::kNoRoom ? Outcome{Refusal::kInvalid} : status;
}

Outcome Device::set_dirty(Address address, bool dirty) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  const Unlocked unlocked(lock_);
  return residency_->set_dirty(address, dirty);
}

Outcome Device::resident_bytes(Range range, std::size_t& bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  bytes = residency_->resident_bytes(range);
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
  released_bytes = residency_->release_spare(SIZE_MAX);
  return {};
}

}  // namespace ebbtide
