#include "bindings/plugins/allocator.hpp"

#include <algorithm>
#include <cassert>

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

// If memory runs out, this waits for streams to finish with the freed blocks, and tries once more.
template <class Attempt>
void Allocator::retry_or_throw(std::size_t size, Attempt attempt) {
  Outcome outcome = attempt();
  if (lacks_memory(outcome, device_->driver())) {
    outcome = drain_freed();
    if (outcome.ok()) outcome = attempt();
  }
  if (!outcome.ok()) throw_refusal(outcome, size);
}

void Allocator::throw_refusal(Outcome outcome, std::size_t size) {
  Text text;
  if (!lacks_memory(outcome, device_->driver())) {
    explain(text << "ebbtide failed on " << name_ << ": ", outcome, device_->driver());
    throw Refused(text.c_str());
  }
  // Tools that search for a batch size look for these first words.
  text << (name_.starts_with("cuda") ? "CUDA" : "NPU") << " out of memory. ebbtide cannot provide "
       << Bytes{size} << " on " << name_ << ": ";
  explain(text, outcome, device_->driver());
  std::size_t pinned = 0, exposed = 0;
  const Locked locked(lock_);
  for (const auto& [start, record] : records_) {
    pinned += record.has_lifetime_pin ? record.whole.range.size : 0;
    exposed += record.exposed ? record.whole.range.size : 0;
  }
  text << ". The budget is " << Bytes{device_->budget()} << ", and " << Bytes{pinned}
       << " of it cannot be offloaded";
  if (exposed != 0) text << " (" << Bytes{exposed} << " because raw addresses were taken)";
  text << ". Raise the budget or use a smaller batch.";
  throw OutOfMemory(text.c_str());
}

void Allocator::throw_if_refused(Outcome outcome) {
  if (!outcome.ok()) throw_refusal(outcome, 0);
}

StreamId Allocator::number_of(NativeStream stream) {
  StreamId number = kNoStream;
  throw_if_refused(device_->import_stream(stream, number));
  return number;
}

// Waits until no stream uses a freed block.
Outcome Allocator::drain_freed() {
  EBBTIDE_CHECK(drain_quarantine());
  return device_->synchronize();
}

// Only one thread drains at a time, so that none gives up for lack of the blocks that another is
// about to free. Blocks stay in quarantine until the wait has succeeded.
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
    unpin_and_free(quarantine_.front());
    quarantine_.pop_front();
  }
  return {};
}

Address Allocator::allocate(std::size_t size, NativeStream stream) {
  const Request request{.size = size, .stream = number_of(stream)};
  PinRequest whole{{}, Access::kWrite};
  retry_or_throw(size, [&] {
    Block block;
    EBBTIDE_CHECK(device_->allocate(request, block));
    whole.range = block.range;
    const Outcome pinned = device_->pin({&whole, 1});
    if (!pinned.ok()) static_cast<void>(device_->free(block.range.start));
    return pinned;
  });
  const Locked locked(lock_);
  records_.emplace(whole.range.start, BlockRecord{.whole = whole, .stream = request.stream});
  return whole.range.start;
}

void Allocator::free(Address start) noexcept {
  if (device_->is_forked()) return;
  {
    const Locked locked(lock_);
    auto node = records_.extract(start);
    if (node.empty()) return;
    if (!node.mapped().has_unknown_users) return unpin_and_free(node.mapped());
    quarantined_bytes_ += node.mapped().whole.range.size;
    quarantine_.push_back(std::move(node.mapped()));
    // Draining costs a wait for the whole device, so it is done in batches.
    if (quarantined_bytes_ < device_->budget() / 16) return;
  }
  static_cast<void>(drain_freed());
}

void Allocator::unpin_and_free(BlockRecord& record) {
  const Address start = record.whole.range.start;
  if (record.has_lifetime_pin) end_lifetime_pin(record);
  for (const StreamId other : record.other_streams) {
    StreamPoint point;
    // If the use cannot be recorded, the block is leaked, since it could never be reused safely.
    if (device_->record_lazily(other, point).ok() && !device_->record_use(start, point).ok()) {
      return;
    }
  }
  static_cast<void>(device_->free(start));
}

// A stream that gives no point has been closed, and so has finished.
void Allocator::end_lifetime_pin(BlockRecord& record) {
  assert(record.has_lifetime_pin);
  const std::span whole(&record.whole, 1);
  StreamPoint point;
  for (const StreamId other : record.other_streams) {
    if (device_->record_lazily(other, point).ok()) {
      static_cast<void>(device_->extend_pin(whole, point));
    }
  }
  if (device_->record_lazily(record.stream, point).ok()) {
    device_->unpin_after(whole, point);
  } else {
    device_->unpin(whole);
  }
  record.has_lifetime_pin = false;
}

Allocator::BlockRecord* Allocator::record_at(Address address) {
  const auto after = records_.upper_bound(address);
  if (after == records_.begin()) return nullptr;
  BlockRecord& record = std::prev(after)->second;
  return record.whole.range.contains(address) ? &record : nullptr;
}

bool Allocator::owns_any(std::span<const Address> addresses) {
  const Locked locked(lock_);
  return std::ranges::any_of(addresses, [&](Address at) { return record_at(at) != nullptr; });
}

void Allocator::record_stream(Address address, std::optional<NativeStream> stream) {
  if (!owns_any({&address, 1})) return;
  const StreamId other = stream ? number_of(*stream) : kNoStream;
  const Locked locked(lock_);
  BlockRecord* record = record_at(address);
  if (record == nullptr) return;
  if (!stream) {
    record->has_unknown_users = true;
  } else if (other != record->stream && std::ranges::count(record->other_streams, other) == 0) {
    record->other_streams.push_back(other);
  }
}

void Allocator::expose(Address address) {
  std::size_t size = 0;
  if (const Locked locked(lock_); const BlockRecord* record = record_at(address)) {
    size = record->whole.range.size;
  }
  retry_or_throw(size, [&] {
    const Locked locked(lock_);
    BlockRecord* record = record_at(address);
    if (record == nullptr) return Outcome{};
    if (!record->has_lifetime_pin) EBBTIDE_CHECK(device_->pin({&record->whole, 1}));
    record->has_lifetime_pin = record->exposed = true;
    return Outcome{};
  });
}

void Allocator::empty_cache() {
  if (device_->is_forked()) return;
  throw_if_refused(drain_freed());
  std::size_t released = 0;
  throw_if_refused(device_->trim(released));
}

void Allocator::forget_stream(NativeStream stream) {
  throw_if_refused(device_->close_stream(number_of(stream)));
}

void Allocator::start_paging(std::span<const Address> tensors) {
  // Uses were not tracked until now, so any stream may still be using any block.
  throw_if_refused(device_->driver().wait_for_all_streams());
  const Locked locked(lock_);
  paging_ = true;
  for (const Address address : tensors) {
    if (BlockRecord* record = record_at(address)) record->is_tensor = true;
  }
  for (auto& [start, record] : records_) {
    if (record.has_lifetime_pin && record.is_tensor && !record.exposed) end_lifetime_pin(record);
  }
}

bool Allocator::stop_paging() {
  Outcome outcome;
  {
    const Locked locked(lock_);
    std::vector<PinRequest> requests;
    for (const auto& [start, record] : records_) {
      if (!record.has_lifetime_pin) requests.push_back(record.whole);
    }
    outcome = device_->pin(requests);
    if (outcome.ok()) {
      for (auto& [start, record] : records_) record.has_lifetime_pin = true;
      paging_ = false;
    }
  }
  if (!lacks_memory(outcome, device_->driver())) throw_if_refused(outcome);
  return outcome.ok();
}

OperatorPins Allocator::begin_operator(std::span<const Address> reads,
                                       std::span<const Address> writes) {
  OperatorPins pins;
  std::size_t size = 0;
  {
    const Locked locked(lock_);
    const auto add = [&](Address address, Access access) {
      const BlockRecord* record = record_at(address);
      if (record == nullptr) return;
      pins.requests.push_back({record->whole.range, access});
      size += record->whole.range.size;
    };
    for (const Address address : writes) add(address, Access::kWrite);
    for (const Address address : reads) add(address, Access::kRead);
  }
  if (!pins.requests.empty()) retry_or_throw(size, [&] { return device_->pin(pins.requests); });
  return pins;
}

void Allocator::end_operator(const OperatorPins& pins, std::span<const Address> results,
                             NativeStream stream) {
  StreamPoint point;
  throw_if_refused(device_->record_lazily(number_of(stream), point));
  {
    const Locked locked(lock_);
    const auto mark_seen = [&](Address address) {
      BlockRecord* record = paging_ ? record_at(address) : nullptr;
      if (record == nullptr || !record->has_lifetime_pin || record->exposed) return;
      if (record->stream != point.stream && !device_->extend_pin({&record->whole, 1}, point).ok()) {
        return;
      }
      record->is_tensor = true;
      end_lifetime_pin(*record);
    };
    for (const PinRequest& request : pins.requests) mark_seen(request.range.start);
    for (const Address address : results) mark_seen(address);
  }
  if (!pins.requests.empty()) device_->unpin_after(pins.requests, point);
}

}  // namespace ebbtide::plugins
