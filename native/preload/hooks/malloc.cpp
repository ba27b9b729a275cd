// The malloc family. Large blocks are managed; the rest go to the next allocator.
//
// Every way into either allocator defers signals, so that no handler runs on top of their locks.
#include <malloc.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "platform/memory.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/memory/heap.hpp"
#include "preload/process/join.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/libc_code.hpp"

#define CALLER __builtin_return_address(0)

namespace ebbtide::preload {
namespace {

// Serves the allocations that dlsym() makes while it looks for the next allocator.
class Bootstrap {
 public:
  void* allocate(std::size_t size) {
    const std::size_t start = used_.fetch_add(round_up(size, alignof(std::max_align_t)));
    return start + size <= bytes_.size() ? &bytes_[start] : nullptr;
  }
  bool owns(const void* block) const {
    return Range{address_of(bytes_.data()), bytes_.size()}.contains(address_of(block));
  }
  std::size_t bytes_after(const void* block) const {
    return bytes_.end() - static_cast<const std::byte*>(block);
  }

 private:
  alignas(std::max_align_t) std::array<std::byte, 8 * kKiB> bytes_{};
  std::atomic<std::size_t> used_{0};
};

constinit Bootstrap bootstrap;
thread_local bool resolving = false;

bool is_ready(Hook& hook) {
  if (hook.resolved.load(std::memory_order_relaxed) != nullptr) return true;
  if (resolving) return false;
  resolving = true;
  hook.resolve();
  resolving = false;
  return true;
}

// Whether the request is for our heap. If not, it is counted as one for the next allocator.
inline bool goes_to_heap(std::size_t size, const void* caller) {
  if (size >= smallest_managed.load(std::memory_order_relaxed) && !is_libc(caller)) [[unlikely]] {
    if (join()) return true;
  }
  note_unmanaged(size);
  return false;
}

void* or_no_memory(void* block) {
  if (block == nullptr) errno = ENOMEM;
  return block;
}

void* allocate(std::size_t size, std::size_t alignment = 1) {
  return or_no_memory(heap().allocate(size, alignment, Heap::Kind::kPromised));
}

void* allocate_aligned(std::size_t alignment, std::size_t size, const void* caller);
void* reallocate(void* block, std::size_t size, const void* caller);

}  // namespace

HOOK(void*, malloc, (std::size_t size)) {
  const SignalsDeferred deferred;
  if (goes_to_heap(size, CALLER)) return allocate(size);
  return is_ready(link_malloc) ? NEXT(malloc)(size) : bootstrap.allocate(size);
}

HOOK(void*, calloc, (std::size_t count, std::size_t each)) {
  const SignalsDeferred deferred;
  std::size_t size = 0;
  if (__builtin_mul_overflow(count, each, &size)) return or_no_memory(nullptr);
  if (goes_to_heap(size, CALLER)) return or_no_memory(heap().allocate_zeros(size));
  return is_ready(link_calloc) ? NEXT(calloc)(count, each) : bootstrap.allocate(size);
}

HOOK(void, free, (void* block)) {
  const SignalsDeferred deferred;
  if (is_managed(block)) [[unlikely]] {
    heap().free(block);
  } else if (!bootstrap.owns(block) && is_ready(link_free)) {
    NEXT(free)(block);
  }
}

// These are from C23. An allocator that has them would otherwise be handed our blocks.
HOOK(void, free_sized, (void* block, std::size_t)) { hook_free(block); }
HOOK(void, free_aligned_sized, (void* block, std::size_t, std::size_t)) { hook_free(block); }

HOOK(std::size_t, malloc_usable_size, (void* block)) {
  const SignalsDeferred deferred;
  if (is_managed(block)) return heap().size_of(block);
  return bootstrap.owns(block) ? bootstrap.bytes_after(block) : NEXT(malloc_usable_size)(block);
}

HOOK(void*, realloc, (void* block, std::size_t size)) { return reallocate(block, size, CALLER); }

HOOK(void*, reallocarray, (void* block, std::size_t count, std::size_t each)) {
  std::size_t size = 0;
  if (__builtin_mul_overflow(count, each, &size)) return or_no_memory(nullptr);
  return reallocate(block, size, CALLER);
}

HOOK(int, posix_memalign, (void** result, std::size_t alignment, std::size_t size)) {
  const SignalsDeferred deferred;
  if (!std::has_single_bit(alignment) || alignment < sizeof(void*)) return EINVAL;
  if (!goes_to_heap(size, CALLER)) return NEXT(posix_memalign)(result, alignment, size);
  void* block = heap().allocate(size, alignment, Heap::Kind::kPromised);
  if (block == nullptr) return ENOMEM;
  *result = block;
  return 0;
}

HOOK(void*, aligned_alloc, (std::size_t alignment, std::size_t size)) {
  const SignalsDeferred deferred;
  const bool to_heap = std::has_single_bit(alignment) && goes_to_heap(size, CALLER);
  return to_heap ? allocate(size, alignment) : NEXT(aligned_alloc)(alignment, size);
}

HOOK(void*, memalign, (std::size_t alignment, std::size_t size)) {
  return allocate_aligned(alignment, size, CALLER);
}

HOOK(void*, valloc, (std::size_t size)) { return allocate_aligned(sys::page_size(), size, CALLER); }

HOOK(void*, pvalloc, (std::size_t size)) {
  if (size > SIZE_MAX - sys::page_size()) return or_no_memory(nullptr);
  return allocate_aligned(sys::page_size(), round_up(size, sys::page_size()), CALLER);
}

HOOK(int, malloc_trim, (std::size_t pad)) {
  const SignalsDeferred deferred;
  const bool released = has_joined() && EngineCall()->release_spare(SIZE_MAX) != 0;
  return NEXT(malloc_trim)(pad) | static_cast<int>(released);
}

// These only lock the next allocator's arenas.
#define HOOK_DEFERRING(result, name, parameters, arguments) \
  HOOK(result, name, parameters) {                          \
    const SignalsDeferred deferred;                         \
    return NEXT(name) arguments;                            \
  }
HOOK_DEFERRING(int, mallopt, (int option, int value), (option, value))
HOOK_DEFERRING(int, malloc_info, (int options, FILE* stream), (options, stream))
HOOK_DEFERRING(void, malloc_stats, (), ())
HOOK_DEFERRING(struct mallinfo, mallinfo, (), ())
#if __GLIBC_PREREQ(2, 33)
HOOK_DEFERRING(struct mallinfo2, mallinfo2, (), ())
#endif

namespace {

void* allocate_aligned(std::size_t alignment, std::size_t size, const void* caller) {
  const SignalsDeferred deferred;
  const bool to_heap = alignment <= SIZE_MAX / 2 && goes_to_heap(size, caller);
  return to_heap ? allocate(size, std::bit_ceil(alignment)) : NEXT(memalign)(alignment, size);
}

// A block moves to the heap when it grows past the threshold, and back when it shrinks.
void* reallocate(void* block, std::size_t size, const void* caller) {
  const SignalsDeferred deferred;
  const bool managed = is_managed(block);
  const bool to_heap = goes_to_heap(size, managed ? nullptr : caller);
  if (!managed && !to_heap && !bootstrap.owns(block)) return NEXT(realloc)(block, size);
  if (size == 0) {
    hook_free(block);
    return nullptr;
  }
  if (managed && to_heap && heap().resize_in_place(block, size)) return block;
  void* moved = to_heap ? allocate(size) : NEXT(malloc)(size);
  if (moved != nullptr && block != nullptr) {
    std::memcpy(moved, block, std::min(size, hook_malloc_usable_size(block)));
    hook_free(block);
  }
  return moved;
}

}  // namespace
}  // namespace ebbtide::preload
