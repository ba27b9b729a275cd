// Where slabs come from, and where they and medium blocks go back to: glibc's allocator, or the
// heap. These calls take those allocators' locks, so the caller defers signals and holds no lock.
#pragma once

#include "base/units.hpp"

// glibc's allocator, under the names that nobody replaces.
extern "C" {
void* glibc_malloc(std::size_t size) __asm__("__libc_malloc");
void* glibc_memalign(std::size_t alignment, std::size_t size) __asm__("__libc_memalign");
void glibc_free(void* block) __asm__("__libc_free");
}

namespace ebbtide::preload {

// Up to kSlabSize bytes that start on a unit of the block map, or nothing.
Range obtain_slab_memory(std::size_t slot_size);
void release_memory(Range memory);

}  // namespace ebbtide::preload
