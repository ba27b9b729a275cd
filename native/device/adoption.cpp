// Placing and freeing the blocks that the caller's memory backs.
//
// The pool sees only whole pages of them: one block for the pages that an adopted block has to
// itself, and one for each shared page. So no other kind of block is ever placed in such a page.
#include <algorithm>

#include "device/device.hpp"

namespace ebbtide {
namespace {

// The caller's bytes that belong at `place`, within a block that starts at `start`.
Range memory_behind(Range place, Address start, Range memory) {
  return memory.overlap({memory.start + (place.start - start), place.size});
}

}  // namespace

Outcome Device::adopt(std::byte* backing, std::size_t size, Block& block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  if (size > space_.size) return Refusal::kNoAddresses;
  const Range memory{address_of(backing), size};
  size = round_up(std::max<std::size_t>(size + traits_.padding, 1), traits_.alignment);
  const bool is_small = size <= page_size_ / 2;
  SharedPage*& filling = shared_pages_.filling;
  if (is_small && filling != nullptr && filling->room_after_parts().size >= size) {
    block = {.range = {filling->room_after_parts().start, size}};
    filling->add(block.range, memory);
    ++adopted_without_pages_;
    return {};
  }
  block = {.range = {0, is_small ? size : round_up(size, page_size_)}};
  EBBTIDE_CHECK(place_adopted({&memory, 1}, {&block, 1}));
  if (is_small) filling = &shared_pages_.part_at(block.range.start)->page;
  return {};
}

Outcome Device::adopt_group(std::span<const Range> memories, std::span<Block> blocks) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  if (memories.empty() || memories.size() != blocks.size()) return Refusal::kInvalid;
  std::size_t offset = 0;
  for (std::size_t index = 0; index < memories.size(); ++index) {
    if (memories[index].size > space_.size || offset > space_.size) return Refusal::kNoAddresses;
    const std::size_t padding = index + 1 == memories.size() ? traits_.padding : 0;
    const std::size_t size = std::max<std::size_t>(memories[index].size + padding, 1);
    blocks[index] = {.range = {offset, round_up(size, traits_.alignment)}};
    offset = blocks[index].range.end();
  }
  return place_adopted(memories, blocks);
}

// The blocks lie back to back from address 0, and are moved to where the pool has room.
Outcome Device::place_adopted(std::span<const Range> memories, std::span<Block> blocks) {
  std::vector<Request> requests;
  std::size_t covered = 0;
  const auto cover = [&](std::size_t size) {
    requests.push_back({.size = size, .alignment = page_size_});
    covered += size;
  };
  for (const Block& block : blocks) {
    if (const Range own = block.range.inner(page_size_); !own.empty()) cover(own.size);
    if (covered < block.range.end()) cover(page_size_);
  }
  std::vector<Block> pieces(requests.size());
  if (!pool_->allocate_group(requests, pieces)) return Refusal::kNoAddresses;
  const Range whole{pieces.front().range.start, covered};
  for (const Block& piece : pieces) mark_occupied(piece.range);
  for (Block& block : blocks) block.range.start += whole.start;
  // The stream pins of the pages' last users have completed, but may not have been ended yet.
  poll();
  std::vector<std::unique_ptr<SharedPage>> shared;
  Status status;
  {
    const Unlocked unlocked(lock_);
    for (std::size_t index = 0; index < blocks.size() && status.ok(); ++index) {
      status = back_pages(blocks[index].range, memories[index], shared);
    }
    if (!status.ok() && !residency_->discard(whole).ok()) {
      // The engine may still name these, so they and their addresses are leaked.
      for (std::unique_ptr<SharedPage>& page : shared) std::ignore = page.release();
      return status;
    }
  }
  if (!status.ok()) {
    for (const Block& piece : pieces) pool_->free(piece.range.start);
    for (const Block& piece : pieces) residency_->occupancy().release(piece.range);
    return status;
  }
  for (std::unique_ptr<SharedPage>& page : shared) shared_pages_.add(std::move(page));
  adopted_without_pages_ += std::ranges::count_if(
      blocks, [&](const Block& block) { return block.range.inner(page_size_).empty(); });
  return {};
}

// Runs without the lock. `shared` holds the shared pages of the earlier blocks, and gains new ones.
Status Device::back_pages(Range block, Range memory,
                          std::vector<std::unique_ptr<SharedPage>>& shared) {
  for (Range rest = block; !rest.empty();) {
    const Range page{round_down(rest.start, page_size_), page_size_};
    const bool is_shared = rest.overlap(page).size != page_size_;
    const Range place = is_shared ? rest.overlap(page) : rest.inner(page_size_);
    const Range behind = memory_behind(place, block.start, memory);
    rest = Range::between(place.end(), rest.end());
    if (!is_shared) {
      EBBTIDE_TRY(residency_->adopt({place.start, behind.size}, bytes_at(behind.start)));
      continue;
    }
    if (place.start == page.start) {
      shared.push_back(std::make_unique<SharedPage>(page, *residency_, *driver_));
      EBBTIDE_TRY(residency_->adopt(page.start, *shared.back()));
    }
    shared.back()->add(place, behind);
  }
  return {};
}

Outcome Device::free_adopted(Range block) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_not_forked());
  poll();
  const SplitRange split = shared_pages_.split(block);
  if (std::ranges::any_of(split.parts, [](const Part* part) { return part->pins != 0; })) {
    return Refusal::kInvalid;
  }
  const Status written = write_back_split(split);
  std::vector<std::unique_ptr<SharedPage>> emptied;
  for (const Part* part : split.parts) {
    SharedPage& page = part->page;
    page.remove(*part);
    if (page.empty()) emptied.push_back(shared_pages_.take(page));
  }
  Outcome freed;
  if (split.rest.empty()) {
    --adopted_without_pages_;
  } else {
    freed = free_adopted_pages(split.rest);
  }
  for (std::unique_ptr<SharedPage>& page : emptied) {
    if (const Outcome outcome = free_adopted_pages(page->range()); !outcome.ok()) {
      freed = outcome;
      std::ignore = page.release();  // the engine may still name it
    }
  }
  if (closed_) residency_->release_spare(SIZE_MAX);
  return freed.ok() ? written : freed;
}

Outcome Device::free_adopted_pages(Range pages) {
  {
    const Unlocked unlocked(lock_);
    // If this fails the pages are leaked: while they keep their old backing they must not be
    // reused.
    EBBTIDE_CHECK(residency_->discard(pages));
  }
  const std::optional<Block> freed = free_in_pool(pages.start);
  if (!freed) return Refusal::kUnknownBlock;
  // Adopted blocks are not counted, so this cancels what mark_unoccupied() subtracts.
  occupied_bytes_ += pages.size;
  if (!freed->has_pending_uses) mark_unoccupied(pages);
  return {};
}

}  // namespace ebbtide
