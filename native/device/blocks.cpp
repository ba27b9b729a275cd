// Placing and freeing blocks, and telling the residency engine which pages they occupy.
#include <algorithm>
#include <cassert>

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

Outcome change_count(Part& part, CountChange change, std::uint32_t& count) {
  const std::int64_t before = change == CountChange::kSet ? 0 : part.references;
  const std::int64_t after = change == CountChange::kSubtract ? before - count : before + count;
  if (after < 0 || after > UINT32_MAX) return Refusal::kInvalid;
  count = part.references = after;
  return {};
}

}  // namespace

// A block starts on a page boundary where that wastes little, so that pinning or offloading it does
// not affect its neighbours.
Request Device::padded_and_aligned(Request request) const {
  constexpr std::size_t kPagesWorthAligning = 16;
  request.size += traits_.padding;
  if (request.size >= page_size_ &&
      (round_down(request.size, page_size_) == request.size ||
       request.size >= std::min(kPagesWorthAligning * page_size_, budget() / 2))) {
    request.alignment = std::max(request.alignment, page_size_);
  }
  return request;
}

Outcome Device::check_capacity(std::size_t size) {
  if (size > budget()) return Refusal::kOverBudget;
  if (occupied_bytes_ + size <= capacity()) return {};
  poll();
  if (occupied_bytes_ + size <= capacity()) return {};
  // Held blocks count as free here, because a pin that needs their room waits for them.
  const bool fits = occupied_bytes_ - pool_->stats().held_bytes + size <= capacity();
  return fits ? Refusal::kNone : Refusal::kOverCapacity;
}

bool Device::fits_beside_pins(Range range) {
  // Most blocks fit even if none of their pages is pinned yet, which saves counting those.
  if (caller_pins_.pages() * page_size_ + range.size + 2 * page_size_ <= budget()) return true;
  return caller_pins_.pages_with(range) <= budget_pages_;
}

// A block of whole pages starts on a page boundary, and so touches no more pages than that.
Outcome Device::available_bytes(std::size_t& bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  const auto left = [](std::size_t all, std::size_t taken) { return all - std::min(all, taken); };
  const std::size_t unpinned = left(budget(), caller_pins_.pages() * page_size_);
  const std::size_t unoccupied = left(capacity(), occupied_bytes_ - pool_->stats().held_bytes);
  bytes = left(round_down(std::min(unpinned, unoccupied), page_size_), traits_.padding);
  return {};
}

Outcome Device::allocate(const Request& request, Block& block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  EBBTIDE_CHECK(check_capacity(request.size));
  const std::optional<Block> placed = pool_->allocate(padded_and_aligned(request));
  if (!placed) return Refusal::kNoAddresses;
  if (!fits_beside_pins(placed->range)) {
    pool_->free(placed->range.start);
    return Refusal::kOverBudget;
  }
  mark_occupied(placed->range);
  occupied_bytes_ += placed->range.size;
  block = *placed;
  return {};
}

Outcome Device::allocate_group(std::span<const Request> members, std::span<Block> blocks) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  if (members.empty() || members.size() != blocks.size()) return Refusal::kInvalid;
  Request whole = members.front();
  whole.size = 0;
  for (const Request& member : members) {
    if (member.size > budget()) return Refusal::kOverBudget;
    whole.size += round_up(std::max<std::size_t>(member.size, 1), traits_.alignment);
  }
  EBBTIDE_CHECK(check_capacity(whole.size));
  std::vector<Request> requests(members.begin(), members.end());
  requests.front().alignment = padded_and_aligned(whole).alignment;
  requests.back().size += traits_.padding;
  if (!pool_->allocate_group(requests, blocks)) return Refusal::kNoAddresses;
  const Range range = Range::between(blocks.front().range.start, blocks.back().range.end());
  if (!fits_beside_pins(range)) {
    for (const Block& block : blocks) pool_->free(block.range.start);
    return Refusal::kOverBudget;
  }
  for (const Block& block : blocks) mark_occupied(block.range);
  occupied_bytes_ += range.size;
  return {};
}

Outcome Device::free(Address start) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  const std::optional<Block> freed = free_in_pool(start);
  if (!freed) return Refusal::kUnknownBlock;
  if (!freed->has_pending_uses) mark_unoccupied(freed->range);
  if (closed_) residency_->release_spare(SIZE_MAX);
  return {};
}

Outcome Device::free_except(Address start, std::span<const Range> keep) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  const std::optional<Block> block = pool_->find(start);
  if (!block) return Refusal::kUnknownBlock;
  EBBTIDE_CHECK(outcome_of(pool_->free_except(start, keep)));
  if (learning_) residency_->prediction().freed(block->range);
  if (block->has_pending_uses) return {};
  for (const Range& kept : keep) {
    mark_unoccupied(Range::between(start, kept.start));
    start = round_up(kept.end(), pool_->granule());
  }
  mark_unoccupied(Range::between(start, block->range.end()));
  return {};
}

Outcome Device::record_use(Address start, StreamPoint until) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  if (streams_.find(until.stream) == nullptr) return {};  // closed, and so complete
  return outcome_of(pool_->record_use(start, until));
}

Outcome Device::change_references(Address start, CountChange change, std::uint32_t& count) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  if (Part* part = shared_pages_.part_at(start)) return change_count(*part, change, count);
  if (!pool_->find(start)) return Refusal::kUnknownBlock;
  const std::optional<std::uint32_t> result =
      change == CountChange::kSet   ? pool_->set_references(start, count)
      : change == CountChange::kAdd ? pool_->add_references(start, count)
                                    : pool_->subtract_references(start, count);
  if (!result) return Refusal::kInvalid;
  count = *result;
  return {};
}

void Device::mark_occupied(Range block) {
  residency_->occupancy().occupy(block);
  if (learning_) residency_->prediction().allocated(block);
}

std::optional<Block> Device::free_in_pool(Address start) {
  const std::optional<Block> freed = pool_->free(start);
  if (freed && learning_) residency_->prediction().freed(freed->range);
  return freed;
}

void Device::released(const Block& block) { mark_unoccupied(block.range); }

void Device::mark_unoccupied(Range range) {
  assert(range.size <= occupied_bytes_);
  residency_->occupancy().release(range);
  occupied_bytes_ -= range.size;
}

}  // namespace ebbtide
