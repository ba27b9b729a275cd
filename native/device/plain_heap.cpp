#include "device/plain_heap.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace ebbtide {
namespace {

// Below this malloc keeps what is freed too.
constexpr std::size_t kSmallest = 64 * kKiB;
// Zeros this large are often sparse, so they are left for the kernel to supply.
constexpr std::size_t kLazyZeros = 32 * kMiB;

// Empty if the kernel will not overcommit, and then malloc serves everything.
Range map_space(std::size_t size) {
  const long start = sys::call(SYS_mmap, 0, size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start < 0) return {};
  sys::call(SYS_madvise, start, size, MADV_HUGEPAGE);
  return {static_cast<Address>(start), size};
}

PoolConfig config_for(Range space) {
  PoolConfig config;
  config.space = space;
  return config;
}

bool release(Range range) {
  const Range pages = range.inner(sys::page_size());
  return pages.empty() || sys::call(SYS_madvise, pages.start, pages.size, MADV_DONTNEED) == 0;
}

void zero(Range range) {
  if (range.size >= kLazyZeros && release(range)) {
    const Range pages = range.inner(sys::page_size());
    std::memset(bytes_at(range.start), 0, pages.start - range.start);
    range = Range::between(pages.end(), range.end());
  }
  std::memset(bytes_at(range.start), 0, range.size);
}

}  // namespace

PlainHeap::PlainHeap()
    : largest_(sysconf(_SC_PHYS_PAGES) * sys::page_size()),
      space_(map_space(2 * largest_)),
      pool_(config_for(space_)),
      high_water_(space_.start) {}

PlainHeap::~PlainHeap() {
  if (!space_.empty()) sys::unmap(bytes_at(space_.start), space_.size);
}

void* PlainHeap::place(std::size_t size, Range& used) {
  if (size < kSmallest || size > largest_ || space_.empty()) return nullptr;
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
    if (const auto resized = size <= largest_ ? pool_.resize(start, size) : std::nullopt) {
      high_water_ = std::max(high_water_, resized->range.end());
      if (scopes_ == 0) release(Range::between(resized->range.end(), old->range.end()));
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
  if (freed && scopes_ == 0) release(freed->range);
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
    release(extent.range.overlap(Range::between(space_.start, high_water_ + 2 * kMiB)));
  });
}

}  // namespace ebbtide
