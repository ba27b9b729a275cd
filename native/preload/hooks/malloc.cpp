// The malloc family. Small blocks are slots of slabs, and large ones are managed. Slabs and the
// rest come from the next allocator at first, and are managed too once the process has grown, where
// all memory can be paged. Each thread's cache stands in front of all these.
//
// Every way into any allocator defers signals, so that no handler runs on top of their locks.
#include <malloc.h>

#include <algorithm>
#include <bit>
#include <cstring>

#include "platform/memory.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/hooks/startup.hpp"
#include "preload/memory/block_sources.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/known_callers.hpp"
#include "preload/memory/thread_cache.hpp"
#include "preload/process/join.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/libc_code.hpp"
#include "preload/support/library_paths.hpp"
#include "preload/support/unpaged_callers.hpp"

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
constinit std::atomic<bool> next_is_glibc{false};

bool is_ready(Hook& hook) {
  if (hook.resolved.load(std::memory_order_relaxed) != nullptr) return true;
  if (resolving) return false;
  resolving = true;
  hook.resolve();
  resolving = false;
  return true;
}

// libc and the dynamic loader use their blocks with every signal blocked, and on the engine's own
// threads. So theirs always come from the next allocator, as do those of drivers.
bool uses_cache(const void* caller) {
  if (!is_caching.load(std::memory_order_relaxed) || is_monitor_thread) return false;
  if (known_callers.contains(caller)) return true;
  if (is_libc(caller) || (pages_all_memory() && is_unpaged_caller(caller))) return false;
  known_callers.add(caller);
  return true;
}

bool is_large(std::size_t size) { return size >= smallest_managed.load(std::memory_order_relaxed); }

// For a caller that uses the cache.
bool is_for_heap(std::size_t size) {
  return pages_small_blocks.load(std::memory_order_relaxed) || is_large(size);
}

// Whether the request is for our heap. If not, it is counted as one for the next allocator.
bool goes_to_heap(std::size_t size, const void* caller) {
  if (pages_small_blocks && uses_cache(caller)) return true;
  if (is_large(size) && !is_libc(caller) && join()) return true;
  note_unmanaged(size);
  if (pages_all_memory()) count_unpaged_request(size);
  return false;
}

void end_thread(void*) {
  const SignalsDeferred deferred;
  thread_cache.end();
}

// Paging takes a row of the ledger and whole frames, which is more than a short program's blocks
// are worth. A program that brings its own allocator keeps it until much of the budget is unpaged.
void page_small_blocks_if_due(const void* caller) {
  constexpr std::size_t kWorthPaging = 4 * kMiB;
  if (!pages_all_memory() || pages_small_blocks || is_monitor_thread) return;
  const bool is_torture = job_reference().smallest_managed < kSmallestManaged;
  if (unpaged_requests.load(std::memory_order_relaxed) < (is_torture ? 0 : kWorthPaging)) return;
  // The descriptors of a vfork's child are not those of the process that owns the memory.
  if (is_libc(caller) || is_vfork_child()) return;
  unpaged_requests = 0;
  if (!join()) return;
  if (engine().residency.row().unpageable_bytes > engine().ledger.budget() / 8) {
    start_caching(end_thread);
  }
  if (is_caching) pages_small_blocks = true;
}

// Neither mmap() nor a fault may start a thread, so a process that grows by its own mappings gets
// its budget monitor here. CPython calls realloc() whenever its arenas have doubled.
void start_monitor_if_due(const void* caller) {
  if (!has_joined() || budget_monitor().has_started() || !heap().needs_monitor()) return;
  if (is_libc(caller) || is_unpaged_caller(caller) || !engine().fork_mark.is_set()) return;
  const SignalsDeferred deferred;
  budget_monitor().start();
}

// The first few blocks of a class go to the next allocator, so that short programs make no slabs.
bool is_worth_a_slab(SizeClass size_class) {
  static constinit std::array<std::atomic<std::uint32_t>, kSizeClasses> requested_bytes{};
  constexpr std::size_t kEnough = kSlabSize / 8;
  if (pages_small_blocks.load(std::memory_order_relaxed)) return true;
  if (requested_bytes[size_class].load(std::memory_order_relaxed) >= kEnough) return true;
  requested_bytes[size_class] += kSlotSizes[size_class];
  return false;
}

void* take_from_cache(std::size_t size, std::size_t alignment) {
  if (is_medium(size)) return thread_cache.take_medium({size, alignment, is_for_heap(size)});
  if (size > kLargestSmall || alignment > kLargestSmall) return nullptr;
  const SizeClass size_class = size_class_of(size, alignment);
  if (is_large(kSlotSizes[size_class])) return nullptr;
  return is_worth_a_slab(size_class) ? thread_cache.allocate_small(size_class) : nullptr;
}

// Enters a new block in the block map if it is medium, so that it can be cached when it is freed.
void* record_if_medium(void* block, std::size_t size, const void* caller) {
  if (block == nullptr || !is_medium(size) || !uses_cache(caller)) return block;
  // Caching may have begun while another allocator served this, and a cache gives back to glibc.
  if (is_managed(block) ? heap().must_see_every_block() : !next_is_glibc) return block;
  const Address start = address_of(block);
  if (block_map.reserve(start)) block_map.set(start, BlockMap::Entry(start, size, false));
  return block;
}

void* or_no_memory(void* block) {
  if (block == nullptr) errno = ENOMEM;
  return block;
}

enum class Contents : bool { kAny, kZeros };

// `ask_next()` makes the same request of the next allocator.
template <Contents kContents = Contents::kAny, class AskNext>
__attribute__((noinline)) void* allocate(std::size_t size, std::size_t alignment,
                                         const void* caller, AskNext ask_next) {
  const SignalsDeferred deferred;
  start_monitor_if_due(caller);
  page_small_blocks_if_due(caller);
  void* block = uses_cache(caller) ? take_from_cache(size, alignment) : nullptr;
  if (block != nullptr) return kContents == Contents::kZeros ? std::memset(block, 0, size) : block;
  if (!goes_to_heap(size, caller)) {
    block = ask_next(size, alignment);
  } else if (kContents == Contents::kZeros) {
    block = or_no_memory(heap().allocate_zeros(size));
  } else {
    block = or_no_memory(heap().allocate(size, alignment, Heap::Kind::kPromised));
  }
  return record_if_medium(block, size, caller);
}

#define LIKELY(condition) __builtin_expect(static_cast<bool>(condition), true)

// The fast paths defer signals with these, and not with SignalsDeferred, so that they need no stack
// frame. They are not taken if signals are deferred already.
bool begin_fast_path() {
  if (!LIKELY(!deferral.is_deferring.load(std::memory_order_relaxed))) return false;
  deferral.is_deferring.store(true, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  return true;
}

// The slow path must follow, which runs any pending work.
void abandon_fast_path() {
  std::atomic_signal_fence(std::memory_order_seq_cst);
  deferral.is_deferring.store(false, std::memory_order_relaxed);
  std::atomic_signal_fence(std::memory_order_seq_cst);
}

__attribute__((noinline, cold)) void* after_pending_work(void* block) {
  run_pending_work();
  return block;
}

// Returns its argument.
void* finish_fast_path(void* block = nullptr) {
  abandon_fast_path();
  if (LIKELY(!deferral.has_pending_work.load(std::memory_order_relaxed))) return block;
  return after_pending_work(block);
}

// allocate(), with a fast path for a block that the thread has cached.
template <Contents kContents = Contents::kAny, class AskNext>
__attribute__((always_inline)) inline void* allocate_quickly(std::size_t size,
                                                             std::size_t alignment,
                                                             const void* caller, AskNext ask_next) {
  const auto finish = [size](void* block) {
    block = finish_fast_path(block);
    return kContents == Contents::kZeros ? std::memset(block, 0, size) : block;
  };
  if (LIKELY(known_callers.contains(caller)) && begin_fast_path()) {
    if (LIKELY(size <= kLargestSmall && alignment <= kLargestSmall)) {
      const SizeClass size_class = size_class_of(size, alignment);
      if (LIKELY(thread_cache.has_slot(size_class)))
        return finish(thread_cache.pop_slot(size_class));
    } else if (LIKELY(thread_cache.newest_medium_suits({size, alignment, is_for_heap(size)}))) {
      return finish(thread_cache.pop_medium());
    }
    abandon_fast_path();
  }
  return allocate<kContents>(size, alignment, caller, ask_next);
}

// The size of a block that the block map knows, or 0. It aborts if the block has been freed.
std::size_t recorded_size(BlockMap::Entry entry, Address start, const char* call) {
  if (entry.is_slab()) {
    if (Slot slot{}; !entry.slab().find_live(bytes_at(start), slot)) abort_on_bad_pointer(call);
    return kSlotSizes[entry.size_class()];
  }
  if (!entry.is_medium_at(start)) return 0;
  if (entry.is_cached()) abort_on_bad_pointer(call);
  return entry.medium_size();
}

void free_slowly(void* block, BlockMap::Entry entry, const void* caller);
void* allocate_plain(std::size_t size, const void* caller);
void* allocate_aligned(std::size_t alignment, std::size_t size, const void* caller);
void* reallocate(void* block, std::size_t size, const void* caller);

}  // namespace

HOOK(void*, malloc, (std::size_t size)) { return allocate_plain(size, CALLER); }

HOOK(void*, calloc, (std::size_t count, std::size_t each)) {
  std::size_t total = 0;
  if (__builtin_mul_overflow(count, each, &total)) return or_no_memory(nullptr);
  return allocate_quickly<Contents::kZeros>(total, 1, CALLER, [](std::size_t size, std::size_t) {
    return is_ready(link_calloc) ? NEXT(calloc)(size, 1) : bootstrap.allocate(size);
  });
}

HOOK(void, free, (void* block)) {
  const BlockMap::Entry entry = block_map.find(address_of(block));
  if (begin_fast_path()) {
    if (Slot slot{}; LIKELY(entry.is_slab())) {
      if (entry.slab().find_live(block, slot) &&
          LIKELY(thread_cache.has_room(entry.size_class()))) {
        thread_cache.push_slot(entry.size_class(), slot);
        finish_fast_path();
        return;
      }
    } else if (LIKELY(entry.is_medium_at(address_of(block)) && !entry.is_cached() &&
                      thread_cache.has_room_for_medium(entry.medium_size()) &&
                      !(has_joined() && engine().residency.has_wires()))) {
      thread_cache.push_medium({address_of(block), entry.medium_size()});
      finish_fast_path();
      return;
    }
    abandon_fast_path();
  }
  free_slowly(block, entry, CALLER);
}

// These are from C23. An allocator that has them would otherwise be handed our blocks.
HOOK(void, free_sized, (void* block, std::size_t)) { hook_free(block); }
HOOK(void, free_aligned_sized, (void* block, std::size_t, std::size_t)) { hook_free(block); }

HOOK(std::size_t, malloc_usable_size, (void* block)) {
  const SignalsDeferred deferred;
  const Address start = address_of(block);
  if (const std::size_t size = recorded_size(block_map.find(start), start, "realloc")) return size;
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
  if (!std::has_single_bit(alignment) || alignment < sizeof(void*)) return EINVAL;
  void* block = allocate_quickly(size, alignment, CALLER, [](std::size_t bytes, std::size_t unit) {
    void* given = nullptr;
    return NEXT(posix_memalign)(&given, unit, bytes) == 0 ? given : nullptr;
  });
  // An allocator may answer a request for no bytes with null.
  if (block == nullptr && size != 0) return ENOMEM;
  *result = block;
  return 0;
}

HOOK(void*, aligned_alloc, (std::size_t alignment, std::size_t size)) {
  const auto ask_next = [](std::size_t bytes, std::size_t unit) {
    return NEXT(aligned_alloc)(unit, bytes);
  };
  if (std::has_single_bit(alignment)) return allocate_quickly(size, alignment, CALLER, ask_next);
  const SignalsDeferred deferred;
  return ask_next(size, alignment);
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
  thread_cache.empty();
  const bool released = has_joined() && EngineCall()->release_spare(SIZE_MAX) != 0;
  return NEXT(malloc_trim)(pad) | static_cast<int>(released);
}

// A driver may be the next to be loaded at those addresses.
HOOK(int, dlclose, (void* library)) {
  const int result = NEXT(dlclose)(library);
  known_callers.clear();
  return result;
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
// A wheel is built with headers that lack this one's type, and runs where libc has it.
struct WideMallocInfo {
  std::size_t counts[10];
};
HOOK_DEFERRING(WideMallocInfo, mallinfo2, (), ())

// A program that brings its own allocator keeps it for small blocks. It may ask that about them.
void prepare_malloc() {
  next_is_glibc = is_libc(link_malloc.next()) && is_libc(link_free.next());
  if (next_is_glibc) start_caching(end_thread);
}

namespace {

__attribute__((noinline)) void free_slowly(void* block, BlockMap::Entry entry, const void* caller) {
  const SignalsDeferred deferred;
  const Address start = address_of(block);
  if (Slot slot{}; entry.is_slab() && entry.slab().find_live(block, slot)) {
    thread_cache.free_small(entry.size_class(), slot);
  } else if (const std::size_t size = recorded_size(entry, start, "free")) {
    thread_cache.free_medium({start, size});
  } else if (is_managed(block)) {
    heap().free(block);
  } else if (!bootstrap.owns(block) && is_ready(link_free)) {
    if (is_loader(caller)) wait_for_library_searches();
    NEXT(free)(block);
  }
}

__attribute__((always_inline)) inline void* allocate_plain(std::size_t size, const void* caller) {
  return allocate_quickly(size, 1, caller, [](std::size_t bytes, std::size_t) {
    return is_ready(link_malloc) ? NEXT(malloc)(bytes) : bootstrap.allocate(bytes);
  });
}

void* allocate_aligned(std::size_t alignment, std::size_t size, const void* caller) {
  const auto ask_next = [](std::size_t bytes, std::size_t unit) {
    return NEXT(memalign)(unit, bytes);
  };
  if (alignment <= SIZE_MAX / 2) return allocate(size, std::bit_ceil(alignment), caller, ask_next);
  const SignalsDeferred deferred;
  return ask_next(size, alignment);
}

void* move_block(void* block, std::size_t old_size, std::size_t size, const void* caller) {
  void* moved = allocate_plain(size, caller);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, block, std::min(size, old_size));
  hook_free(block);
  return moved;
}

// For a block that the block map does not know. It moves to the heap when it grows past the
// threshold, and back when it shrinks.
void* reallocate_unrecorded(void* block, std::size_t size, const void* caller) {
  page_small_blocks_if_due(caller);
  const bool managed = is_managed(block);
  if (managed) caller = reinterpret_cast<const void*>(&reallocate_unrecorded);  // it stays paged
  const bool to_heap = goes_to_heap(size, caller);
  if (!managed && !to_heap && !bootstrap.owns(block)) {
    return record_if_medium(NEXT(realloc)(block, size), size, caller);
  }
  if (size == 0) {
    hook_free(block);
    return nullptr;
  }
  if (managed && to_heap && size > kLargestSmall && heap().resize_in_place(block, size)) {
    return record_if_medium(block, size, caller);
  }
  return move_block(block, hook_malloc_usable_size(block), size, caller);
}

void* reallocate(void* block, std::size_t size, const void* caller) {
  if (block == nullptr) return allocate_plain(size, caller);
  start_monitor_if_due(caller);
  const Address start = address_of(block);
  const BlockMap::Entry entry = block_map.find(start);
  const std::size_t old_size = recorded_size(entry, start, "realloc");
  if (old_size != 0 && size == 0) {
    hook_free(block);
    return nullptr;
  }
  if (entry.is_slab()) {
    const bool fits = size <= old_size && old_size - size <= old_size / 4 + kSlotAlignment;
    return fits ? block : move_block(block, old_size, size, caller);
  }
  const SignalsDeferred deferred;
  if (old_size != 0) block_map.set(start, {});
  return reallocate_unrecorded(block, size, caller);
}

}  // namespace
}  // namespace ebbtide::preload
