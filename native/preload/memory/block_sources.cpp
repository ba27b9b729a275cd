#include "preload/memory/block_sources.hpp"

#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/memory/block_map.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/size_classes.hpp"

namespace ebbtide::preload {

Range obtain_slab_memory(std::size_t slot_size) {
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
