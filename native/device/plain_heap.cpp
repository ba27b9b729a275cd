#include "device/plain_heap.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "platform/memory.hpp"

namespace ebbtide {
namespace {

// Below this size, malloc itself keeps the pages of freed blocks.
constexpr std::size_t kMinBlockSize = 64 * kKiB;
// Zeroed blocks of this size are often used sparsely, so the kernel supplies their zeros on demand.
constexpr std::size_t kMinLazilyZeroed = 32 * kMiB;

// The result is empty if the kernel will not overcommit, and then malloc serves everything.
Range map_space(std::size_t size) {
  const long start = sys::map({0, size}, sys::kReadWrite, sys::kLazyZeros);
  if (start < 0) return {};
  const Range space{static_cast<Address>(start), size};
  sys::advise(space, MADV_HUGEPAGE);
  return space;
}

bool release_pages(Range range) {
  const Range pages = range.inner(sys::page_size());
  return pages.empty() || sys::advise(pages, MADV_DONTNEED) == 0;
}

void zero(Range range) {
  if (range.size >= kMinLazilyZeroed && release_pages(range)) {
    const Range pages = range.inner(sys::page_size());
    std::memset(bytes_at(range.start), 0, pages.start - range.start);
    range = Range::between(pages.end(), range.end());
  }
  std::memset(bytes_at(range.start), 0, range.size);
}

}  // namespace

PlainHeap::PlainHeap()
    : max_block_size_(sysconf(_SC_PHYS_PAGES) * sys::page_size()),
      space_(map_space(2 * max_block_size_)),
      pool_({.space = space_}),
      high_water_(space_.start) {}

PlainHeap::~PlainHeap() {
  if (!space_.empty()) sys::unmap(bytes_at(space_.start), space_.size);
}

void* PlainHeap::place(std::size_t size, Range& used) {
  if (size < kMinBlockSize || size > max_block_size_ || space_.empty()) return nullptr;
  const Locked locked(lock_);
  const std::optional<Block> block = pool_.allocate({.size = size});
  if (!block) return nullptr;
  used = block->range.overlap(Range::between(space_.start, high_water_));
  high_water_ = std::max(high_water_, block->range.end());
  return bytes_at(block->range.start);
}

void* PlainHeap::allocate(std::size_t size) {
  Range used;
  void* block = place(size, used);
  return block != nullptr ? block : std::malloc(size);
}

void* PlainHeap::allocate_zeros(std::size_t count, std::size_t each) {
  std::size_t size = 0;
  if (__builtin_mul_overflow(count, each, &size)) return nullptr;
  Range used;
  void* block = place(size, used);
  if (block == nullptr) return std::calloc(count, each);
  zero(used);
  return block;
}

void* PlainHeap::reallocate(void* block, std::size_t size) {
  const Address start = address_of(block);
  if (!space_.contains(start)) return std::realloc(block, size);
  std::size_t old_size = 0;
  {
    const Locked locked(lock_);
    const std::optional<Block> old = pool_.find(start);
    if (!old) return nullptr;
    old_size = old->range.size;
    if (const auto resized = size <= max_block_size_ ? pool_.resize(start, size) : std::nullopt) {
      high_water_ = std::max(high_water_, resized->range.end());
      if (scopes_ == 0) release_pages(Range::between(resized->range.end(), old->range.end()));
      return block;
    }
  }
  void* moved = allocate(size);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, block, std::min(size, old_size));
  free(block);
  return moved;
}

void PlainHeap::free(void* block) {
  if (!space_.contains(address_of(block))) return std::free(block);
  const Locked locked(lock_);
  const std::optional<Block> freed = pool_.free(address_of(block));
  if (freed && scopes_ == 0) release_pages(freed->range);
}

void PlainHeap::count_scopes(int change) {
  {
    const Locked locked(lock_);
    scopes_ += change;
    if (scopes_ != 0) return;
  }
  trim();
}

void PlainHeap::trim() {
  const Locked locked(lock_);
  pool_.for_each_free_range([&](const Extent& extent) {
    // A huge page may have brought in memory beyond the last block.
    release_pages(extent.range.overlap(Range::between(space_.start, high_water_ + 2 * kMiB)));
  });
}

}  // namespace ebbtide
