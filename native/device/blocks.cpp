// Placing and freeing blocks, and telling the residency engine which pages they occupy.
#include <algorithm>

#include "device/device.hpp"

namespace ebbtide {
namespace {

Outcome outcome_of(PoolOutcome outcome) {
  switch (outcome) {
    case PoolOutcome::kDone: return {};
    case PoolOutcome::kUnknownBlock: return Refusal::kUnknownBlock;
    case PoolOutcome::kInvalidArgument: return Refusal::kInvalid;
    default: return Refusal::kNoAddresses;
  }
}

}  // namespace

// Blocks start on a page where that wastes little, so that pins and offloads spare their
// neighbours.
Request Device::shaped(Request request) const {
  constexpr std::size_t kLongPages = 16;
  request.size += traits_.padding;
  if (request.size >= page_size_ &&
      (round_down(request.size, page_size_) == request.size ||
       request.size >= std::min(kLongPages * page_size_, budget() / 2))) {
    request.alignment = std::max(request.alignment, page_size_);
  }
  return request;
}

Outcome Device::admit(std::size_t size) {
  if (size > budget()) return Refusal::kOverBudget;
  if (occupied_bytes_ + size <= capacity()) return {};
  poll();
  if (occupied_bytes_ + size <= capacity()) return {};
  // Held blocks are as good as free: a pin that needs their room waits for them.
  const bool fits = occupied_bytes_ - pool_->stats().held_bytes + size <= capacity();
  return fits ? Refusal::kNone : Refusal::kOverCapacity;
}

bool Device::fits_beside_pins(Range range) {
  if (held_pages_ * page_size_ + range.size + 2 * page_size_ <= budget()) return true;
  return held_pages_ + std::ranges::count(holds_under(range), 0U) <= budget_pages_;
}

Outcome Device::allocate(const Request& request, Block& block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  EBBTIDE_CHECK(admit(request.size));
  const std::optional<Block> placed = pool_->allocate(shaped(request));
  if (!placed) return Refusal::kNoAddresses;
  if (!fits_beside_pins(placed->range)) {
    pool_->free(placed->range.start);
    return Refusal::kOverBudget;
  }
  occupy(placed->range);
  occupied_bytes_ += placed->range.size;
  block = *placed;
  return {};
}

Outcome Device::allocate_group(std::span<const Request> members, std::span<Block> blocks) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  if (members.empty() || members.size() != blocks.size()) return Refusal::kInvalid;
  Request whole = members.front();
  whole.size = 0;
  for (const Request& member : members) {
    if (member.size > budget()) return Refusal::kOverBudget;
    whole.size += round_up(std::max<std::size_t>(member.size, 1), traits_.alignment);
  }
  EBBTIDE_CHECK(admit(whole.size));
  std::vector<Request> requests(members.begin(), members.end());
  requests.front().alignment = shaped(whole).alignment;
  requests.back().size += traits_.padding;
  if (!pool_->allocate_group(requests, blocks)) return Refusal::kNoAddresses;
  const Range range = Range::between(blocks.front().range.start, blocks.back().range.end());
  if (!fits_beside_pins(range)) {
    for (const Block& block : blocks) pool_->free(block.range.start);
    return Refusal::kOverBudget;
  }
  for (const Block& block : blocks) occupy(block.range);
  occupied_bytes_ += range.size;
  return {};
}

Outcome Device::adopt(std::byte* home, std::size_t size, Block& block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  if (size > space_.size) return Refusal::kNoAddresses;
  Request request;
  request.size = round_up(std::max<std::size_t>(size + traits_.padding, 1), page_size_);
  request.alignment = page_size_;
  const std::optional<Block> placed = pool_->allocate(request);
  if (!placed) return Refusal::kNoAddresses;
  block = *placed;
  occupy(block.range);
  poll();  // the pins of the pages' last users have completed, but may not have been ended
  Status status;
  {
    const Unlocked unlocked(lock_);
    status = residency_->adopt({block.range.start, size}, home);
    if (!status.ok()) static_cast<void>(residency_->discard(block.range));
  }
  if (!status.ok()) {
    pool_->free(block.range.start);
    residency_->occupancy().release(block.range);
  }
  return status;
}

Outcome Device::free(Address start) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  const std::optional<Block> freed = retire(start);
  if (!freed) return Refusal::kUnknownBlock;
  if (!freed->has_pending_uses) vacate(freed->range);
  if (closed_) residency_->release_spare(SIZE_MAX);
  return {};
}

Outcome Device::free_adopted(Range block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  poll();
  Status written;
  {
    const Unlocked unlocked(lock_);
    written = residency_->write_back(block);
    // A block whose pages still know their old home must never be handed out again.
    EBBTIDE_CHECK(residency_->discard(block));
  }
  const std::optional<Block> freed = retire(block.start);
  if (!freed) return Refusal::kUnknownBlock;
  occupied_bytes_ += block.size;  // as vacate() expects
  if (!freed->has_pending_uses) vacate(block);
  if (closed_) residency_->release_spare(SIZE_MAX);
  return written;
}

Outcome Device::free_except(Address start, std::span<const Range> keep) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  const std::optional<Block> block = pool_->find(start);
  if (!block) return Refusal::kUnknownBlock;
  EBBTIDE_CHECK(outcome_of(pool_->free_except(start, keep)));
  if (learning_) residency_->prediction().freed(block->range);
  if (block->has_pending_uses) return {};
  for (const Range& kept : keep) {
    vacate(Range::between(start, kept.start));
    start = round_up(kept.end(), pool_->granule());
  }
  vacate(Range::between(start, block->range.end()));
  return {};
}

Outcome Device::find(Address start, Block& block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  const std::optional<Block> found = pool_->find(start);
  if (!found) return Refusal::kUnknownBlock;
  block = *found;
  return {};
}

Outcome Device::record_use(Address start, StreamPoint until) {
  const Call call(*this);
  EBBTIDE_CHECK(call.entered());
  if (find_stream(until.stream) == nullptr) return {};  // closed, and so complete
  return outcome_of(pool_->record_use(start, until));
}

Outcome Device::change_references(Address start, CountChange change, std::uint32_t& count) {
  const Call call(*this);
  EBBTIDE_CHECK(call.open());
  if (!pool_->find(start)) return Refusal::kUnknownBlock;
  const std::optional<std::uint32_t> result =
      change == CountChange::kSet   ? pool_->set_references(start, count)
      : change == CountChange::kAdd ? pool_->add_references(start, count)
                                    : pool_->subtract_references(start, count);
  if (!result) return Refusal::kInvalid;
  count = *result;
  return {};
}

void Device::occupy(Range block) {
  residency_->occupancy().occupy(block);
  if (learning_) residency_->prediction().allocated(block);
}

std::optional<Block> Device::retire(Address start) {
  const std::optional<Block> freed = pool_->free(start);
  if (freed && learning_) residency_->prediction().freed(freed->range);
  return freed;
}

void Device::released(const Block& block) { vacate(block.range); }

void Device::vacate(Range range) {
  residency_->occupancy().release(range);
  occupied_bytes_ -= range.size;
}

}  // namespace ebbtide
