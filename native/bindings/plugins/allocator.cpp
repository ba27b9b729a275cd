#include "allocator.hpp"

#include <algorithm>

#include "platform/text.hpp"

namespace ebbtide::plugins {
namespace {

bool lacks_memory(Outcome outcome, Driver& driver) {
  return outcome.refusal == Refusal::kOverBudget || outcome.refusal == Refusal::kOverCapacity ||
         outcome.refusal == Refusal::kNoAddresses ||
         outcome.status.failure == Failure::kSpillLimit || driver.is_out_of_memory(outcome.status);
}

void explain(Text& text, Outcome outcome, Driver& driver) {
  switch (outcome.refusal) {
    case Refusal::kClosed: text << "the device has been closed"; return;
    case Refusal::kForked: text << "a forked process cannot use its parent's device"; return;
    case Refusal::kOverBudget: text << "it does not fit beside what must stay resident"; return;
    case Refusal::kOverCapacity: text << "the device, host cache and disk are all full"; return;
    case Refusal::kNoAddresses: text << "the device's address range is used up"; return;
    default: break;
  }
  const Errno error{outcome.status.error};
  switch (outcome.status.failure) {
    case Failure::kSpillLimit: text << "the host cache and the spill file are full"; return;
    case Failure::kSpillWrite: text << "the spill file cannot be written: " << error; return;
    case Failure::kSpillRead: text << "the spill file cannot be read: " << error; return;
    case Failure::kChecksum: text << "the spill file returned other bytes than it got"; return;
    default: text << driver.describe(outcome.status);
  }
}

}  // namespace

// Memory that streams have yet to finish with is the last resort.
template <class Attempt>
void Allocator::insist(std::size_t size, Attempt attempt) {
  Outcome outcome = attempt();
  if (lacks_memory(outcome, device_->driver())) {
    outcome = settle();
    if (outcome.ok()) outcome = attempt();
  }
  if (!outcome.ok()) refuse(outcome, size);
}

void Allocator::refuse(Outcome outcome, std::size_t size) {
  Text text;
  if (!lacks_memory(outcome, device_->driver())) {
    explain(text << "ebbtide failed on " << name_ << ": ", outcome, device_->driver());
    throw Refused(text.c_str());
  }
  // Tools that search for a batch size look for these first words.
  text << (name_.starts_with("cuda") ? "CUDA" : "NPU") << " out of memory. ebbtide cannot provide "
       << Bytes{size} << " on " << name_ << ": ";
  explain(text, outcome, device_->driver());
  std::size_t held = 0, exposed = 0;
  const Locked locked(lock_);
  for (const auto& [start, tenant] : tenants_) {
    held += tenant.held ? tenant.whole.range.size : 0;
    exposed += tenant.exposed ? tenant.whole.range.size : 0;
  }
  text << ". The budget is " << Bytes{device_->budget()} << ", and " << Bytes{held}
       << " of it cannot be offloaded";
  if (exposed != 0) text << " (" << Bytes{exposed} << " because raw addresses were taken)";
  text << ". Raise the budget or use a smaller batch.";
  throw OutOfMemory(text.c_str());
}

void Allocator::check(Outcome outcome) {
  if (!outcome.ok()) refuse(outcome, 0);
}

StreamId Allocator::number_of(NativeStream stream) {
  StreamId number = kNoStream;
  check(device_->import_stream(stream, number));
  return number;
}

// Waits until no stream uses a freed block.
Outcome Allocator::settle() {
  EBBTIDE_CHECK(drain_quarantine());
  return device_->synchronize();
}

// One thread at a time, so that none gives up for want of the blocks that another is about to free.
// They stay on the list until the wait has succeeded.
Outcome Allocator::drain_quarantine() {
  if (device_->is_forked()) return Refusal::kForked;
  const Locked draining(drain_lock_);
  const Locked locked(lock_);
  const std::size_t count = quarantine_.size();  // the wait does not cover later ones
  if (count == 0) return {};
  {
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(device_->driver().wait_for_all_streams());
  }
  for (std::size_t left = count; left != 0; --left) {
    quarantined_bytes_ -= quarantine_.front().whole.range.size;
    retire(quarantine_.front());
    quarantine_.pop_front();
  }
  return {};
}

Address Allocator::allocate(std::size_t size, NativeStream stream) {
  const Request request{.size = size, .stream = number_of(stream)};
  PinRequest whole{{}, Access::kWrite};
  insist(size, [&] {
    Block block;
    EBBTIDE_CHECK(device_->allocate(request, block));
    whole.range = block.range;
    const Outcome pinned = device_->pin({&whole, 1});
    if (!pinned.ok()) static_cast<void>(device_->free(block.range.start));
    return pinned;
  });
  const Locked locked(lock_);
  tenants_.emplace(whole.range.start, Tenant{.whole = whole, .stream = request.stream});
  return whole.range.start;
}

void Allocator::free(Address start) noexcept {
  if (device_->is_forked()) return;
  {
    const Locked locked(lock_);
    auto node = tenants_.extract(start);
    if (node.empty()) return;
    if (!node.mapped().has_unknown_users) return retire(node.mapped());
    quarantined_bytes_ += node.mapped().whole.range.size;
    quarantine_.push_back(std::move(node.mapped()));
    // Each release costs a wait for the whole device, so they come in batches.
    if (quarantined_bytes_ < device_->budget() / 16) return;
  }
  static_cast<void>(settle());
}

void Allocator::retire(Tenant& tenant) {
  const Address start = tenant.whole.range.start;
  if (tenant.held) let_go(tenant);
  for (const StreamId other : tenant.other_streams) {
    StreamPoint point;
    // Without a record of its use the block cannot safely be reused, ever.
    if (device_->promise(other, point).ok() && !device_->record_use(start, point).ok()) return;
  }
  static_cast<void>(device_->free(start));
}

// A stream that gives no promise has been closed, and so has finished.
void Allocator::let_go(Tenant& tenant) {
  const std::span whole(&tenant.whole, 1);
  StreamPoint point;
  for (const StreamId other : tenant.other_streams) {
    if (device_->promise(other, point).ok()) static_cast<void>(device_->extend_pin(whole, point));
  }
  if (device_->promise(tenant.stream, point).ok()) {
    device_->unpin_after(whole, point);
  } else {
    device_->unpin(whole);
  }
  tenant.held = false;
}

Allocator::Tenant* Allocator::tenant_at(Address address) {
  const auto after = tenants_.upper_bound(address);
  if (after == tenants_.begin()) return nullptr;
  Tenant& tenant = std::prev(after)->second;
  return tenant.whole.range.contains(address) ? &tenant : nullptr;
}

bool Allocator::owns_any(std::span<const Address> addresses) {
  const Locked locked(lock_);
  return std::ranges::any_of(addresses, [&](Address at) { return tenant_at(at) != nullptr; });
}

void Allocator::record_stream(Address address, std::optional<NativeStream> stream) {
  if (!owns_any({&address, 1})) return;
  const StreamId other = stream ? number_of(*stream) : kNoStream;
  const Locked locked(lock_);
  Tenant* tenant = tenant_at(address);
  if (tenant == nullptr) return;
  if (!stream) {
    tenant->has_unknown_users = true;
  } else if (other != tenant->stream && std::ranges::count(tenant->other_streams, other) == 0) {
    tenant->other_streams.push_back(other);
  }
}

void Allocator::expose(Address address) {
  std::size_t size = 0;
  if (const Locked locked(lock_); const Tenant* tenant = tenant_at(address)) {
    size = tenant->whole.range.size;
  }
  insist(size, [&] {
    const Locked locked(lock_);
    Tenant* tenant = tenant_at(address);
    if (tenant == nullptr) return Outcome{};
    if (!tenant->held) EBBTIDE_CHECK(device_->pin({&tenant->whole, 1}));
    tenant->held = tenant->exposed = true;
    return Outcome{};
  });
}

void Allocator::empty_cache() {
  if (device_->is_forked()) return;
  check(settle());
  std::size_t released = 0;
  check(device_->trim(released));
}

void Allocator::forget_stream(NativeStream stream) {
  check(device_->close_stream(number_of(stream)));
}

void Allocator::start_paging(std::span<const Address> tensors) {
  // Until now any stream may have used any block, unseen.
  check(device_->driver().wait_for_all_streams());
  const Locked locked(lock_);
  paging_ = true;
  for (const Address address : tensors) {
    if (Tenant* tenant = tenant_at(address)) tenant->is_tensor = true;
  }
  for (auto& [start, tenant] : tenants_) {
    if (tenant.held && tenant.is_tensor && !tenant.exposed) let_go(tenant);
  }
}

bool Allocator::stop_paging() {
  Outcome outcome;
  {
    const Locked locked(lock_);
    std::vector<PinRequest> requests;
    for (const auto& [start, tenant] : tenants_) {
      if (!tenant.held) requests.push_back(tenant.whole);
    }
    outcome = device_->pin(requests);
    if (outcome.ok()) {
      for (auto& [start, tenant] : tenants_) tenant.held = true;
      paging_ = false;
    }
  }
  if (!lacks_memory(outcome, device_->driver())) check(outcome);
  return outcome.ok();
}

Pins Allocator::begin_operator(std::span<const Address> reads, std::span<const Address> writes) {
  Pins pins;
  std::size_t size = 0;
  {
    const Locked locked(lock_);
    const auto add = [&](Address address, Access access) {
      const Tenant* tenant = tenant_at(address);
      if (tenant == nullptr) return;
      pins.requests.push_back({tenant->whole.range, access});
      size += tenant->whole.range.size;
    };
    for (const Address address : writes) add(address, Access::kWrite);
    for (const Address address : reads) add(address, Access::kRead);
  }
  if (!pins.requests.empty()) insist(size, [&] { return device_->pin(pins.requests); });
  return pins;
}

void Allocator::end_operator(const Pins& pins, std::span<const Address> results,
                             NativeStream stream) {
  StreamPoint point;
  check(device_->promise(number_of(stream), point));
  {
    const Locked locked(lock_);
    const auto seen = [&](Address address) {
      Tenant* tenant = paging_ ? tenant_at(address) : nullptr;
      if (tenant == nullptr || !tenant->held || tenant->exposed) return;
      if (tenant->stream != point.stream && !device_->extend_pin({&tenant->whole, 1}, point).ok()) {
        return;
      }
      tenant->is_tensor = true;
      let_go(*tenant);
    };
    for (const PinRequest& request : pins.requests) seen(request.range.start);
    for (const Address address : results) seen(address);
  }
  if (!pins.requests.empty()) device_->unpin_after(pins.requests, point);
}

}  // namespace ebbtide::plugins
