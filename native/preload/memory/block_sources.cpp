#include "preload/memory/block_sources.hpp"

#include <utility>

#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/memory/block_map.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/size_classes.hpp"

namespace ebbtide::preload {

void count_unpaged_request(std::size_t size) {
  static thread_local constinit std::size_t uncounted = 0;
  uncounted += size;
  if (uncounted >= kSlabSize) unpaged_requests += std::exchange(uncounted, 0);
}

Range obtain_slab_memory(std::size_t slot_size) {
  if (pages_small_blocks) {
    void* memory = heap().allocate_slab(kSlabSize, BlockMap::kUnit);
    return memory != nullptr ? Range{address_of(memory), kSlabSize} : Range{};
  }
  count_unpaged_request(kSlabSize);
  // This leaves room for glibc's header of the next slab, so that slabs lie back to back.
  constexpr std::size_t kSize = kSlabSize - kSlotAlignment;
  note_unmanaged(slot_size, kSize / slot_size);
  void* memory = glibc_memalign(BlockMap::kUnit, kSize);
  return memory != nullptr ? Range{address_of(memory), kSize} : Range{};
}

void release_memory(Range memory) {
  void* start = bytes_at(memory.start);
  is_managed(start) ? heap().free(start) : glibc_free(start);
}

}  // namespace ebbtide::preload
