// Where slabs come from, and where they and medium blocks go back to: glibc's allocator, or the
// heap. These calls take those allocators' locks, so the caller defers signals and holds no lock.
#pragma once

#include <atomic>

#include "base/units.hpp"

// glibc's allocator, under the names that nobody replaces.
extern "C" {
void* glibc_malloc(std::size_t size) __asm__("__libc_malloc");
void* glibc_memalign(std::size_t alignment, std::size_t size) __asm__("__libc_memalign");
void glibc_free(void* block) __asm__("__libc_free");
}

namespace ebbtide::preload {

// Once this is set, new slabs and medium blocks come from the heap. It needs pages_all_memory(),
// and a process that has joined its job.
inline constinit std::atomic<bool> pages_small_blocks{false};

// What has been asked of the next allocator lately, for slabs and for the program's other blocks.
// Each thread's latest requests are missing from it.
inline constinit std::atomic<std::size_t> unpaged_requests{0};
void count_unpaged_request(std::size_t size);

// Up to kSlabSize bytes that start on a unit of the block map, or nothing.
Range obtain_slab_memory(std::size_t slot_size);
void release_memory(Range memory);

}  // namespace ebbtide::preload
