// How an owner wants its residency engine to behave.
#pragma once

#include "base/units.hpp"

namespace ebbtide {

// The floor of a process that faults. One instruction can need four pages at once.
inline constexpr std::size_t kFloorFrames = 8;

// Limits the split pages. Each keeps its records and a kernel page table in memory.
inline constexpr std::size_t kSplitsPerFrame = 16;

// How often making room may fail before the failure is reported.
inline constexpr int kAttempts = 3;

struct ResidencyConfig {
  // Whether the program touches pages without pinning them. If so, pages are hidden so that their
  // touches are seen, and written behind so that a fault finds a frame ready.
  bool serves_faults = false;
  // The frames outside its pins that the process gets even if the budget has none left. With many
  // processes, this minimum is lowered, at most by half.
  std::size_t floor = 0;
  // A cap on the frames outside its pins, whatever the budget allows.
  std::size_t ceiling = SIZE_MAX;
  Range host_cache;
  // Makes any touch outside a pin fatal, to check that the owner's pins are complete.
  bool parks_unpinned = false;
  // Whether the time between faults is the program's own, and so shows how it uses its pages.
  bool measures_fault_gaps = false;
  std::size_t max_split_pages = 0;  // with 0, pages stay whole
  // For a backend whose subpages take mappings: their size, and how many may be in memory.
  std::size_t mapped_subpage_size = 4 * kKiB;
  std::size_t max_mapped_subpages = 0;
  bool splits_regardless = false;  // for tests: some pages are split whatever their use
};

}  // namespace ebbtide
