// The verbs of virtual memory. Ranges are whole base pages. Every call is signal-safe, and one that
// returns a `long` gives a negative errno on failure.
#pragma once

#include <sys/mman.h>
#include <sys/types.h>

#include <span>

#include "platform/system.hpp"

namespace ebbtide::sys {

inline constexpr int kReadWrite = PROT_READ | PROT_WRITE;
// Zeros that cost no memory, and no commit charge, until they are written.
inline constexpr int kLazyZeros = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

inline constexpr int kKeepSourceMapped = 4;  // MREMAP_DONTUNMAP, which older headers lack

std::size_t page_size();
std::size_t huge_page_size();

// Returns the mapping's start. A `range.start` of 0 leaves the choice to the kernel.
long map(Range range, int protection, int flags, int descriptor = -1, off_t offset = 0);
// Replaces whatever is in the range with lazy zeros, in one step.
long map_zeros_over(Range range, int protection);
// Maps inaccessible addresses exactly there, or fails with EEXIST if any of them is in use.
long reserve_exactly(Range range);
// Lazy zeros for one of the engine's tables, or null.
void* map_private(std::size_t bytes);
long unmap(void* start, std::size_t bytes);

// As mremap(). Returns the new start.
long remap(Range from, Range to, int flags);
// Moves the memory itself, without a copy. It replaces what is at `to`, and leaves a hole.
long move(Range from, Address to);
// The same for a range of several mappings, which older kernels move only one at a time. If it
// fails, some may have moved.
long move_each(Range from, Address to, int flags = MREMAP_MAYMOVE | MREMAP_FIXED);
long protect(Range range, int protection);
long protect_with_key(Range range, int protection, int key);
long advise(Range range, int advice);
// One call for all, which interrupts the other processors only once. Returns how many ranges, from
// the first, have had the advice. That is none before Linux 6.15.
std::size_t advise_all(std::span<const Range> ranges, int advice);
// Faults every page in for writing. Fails before Linux 5.14.
long populate(Range range);
// The same for reading.
long map_in(Range range);
// A touch of a guard marker raises SIGSEGV. Setting one unmaps what was there.
long set_guards(Range range);
long remove_guards(Range range);
long bind_to_node(Range range, int node);

}  // namespace ebbtide::sys
