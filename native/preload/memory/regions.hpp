// The program's own mappings in the arena. Every hook of the mmap() family asks here what lies at
// an address.
//
// Only a private writable file mapping is brought into the arena, since its written pages would
// otherwise be unpageable. It is placed there read-only. Reading it costs only page cache; the
// first write to a page copies it into a frame, and from then on it is paged like any other.
//
// Its addresses are a *reservation* from the heap. The program may unmap any part of it and map
// something else there, so malloc gets none of it back until a while after all is unmapped.
//
// Ranges are whole base pages. Each call takes the regions lock with every signal but faults
// blocked, and may then take the pool lock and the residency lock.
#pragma once

#include <sys/types.h>

#include <array>
#include <optional>

#include "platform/sync.hpp"
#include "preload/memory/region_table.hpp"
#include "preload/support/global.hpp"

namespace ebbtide::preload {

// The arguments of mmap(), other than the range.
struct MapRequest {
  int protection;
  int flags;
  int descriptor;
  off_t offset;
};

class Regions {
 public:
  // Makes a private writable mapping of the file in the arena. Null if it is better left to the
  // kernel.
  void* map_file(std::size_t size, int descriptor, off_t offset);

  // The region at the start of the range, cut down to it.
  Region first_in(Range range);
  bool overlaps_reservation(Range range);

  // These replace the system calls, and fail as libc does. They leave malloc's blocks alone.
  void unmap(Range range);
  // With MAP_FIXED or MAP_FIXED_NOREPLACE.
  void* map_fixed(Range range, const MapRequest& request);
  // mremap() with MREMAP_MAYMOVE, from a reservation or into one. What moves is no longer paged.
  void* move(Range from, std::size_t new_size, int flags, Address target);
  // Records the outcome of mprotect().
  void set_protection(Range range, Region::Protection protection);

  Mutex& lock() { return lock_; }

 private:
  class Lock;

  bool is_reserved(Range range) const;
  bool is_unmapped(Range range) const;
  void set(const Region& region);
  void replace(Range range, Region::Kind kind);

  void occupy_holes(Range range);
  void map_zeros(Range range);
  template <class Call>
  long give_to_kernel(Range range, bool may_be_filled, const char* name, const Call& call);
  long check_movable(Range from, int flags) const;
  long move_to(Range from, Range to, int flags);

  void punch_hole(Range range);
  void protect_holes(Range changed);
  void keep_unmapped(Range reservation);
  bool free_oldest_unmapped();
  void forget_unmapped(std::size_t index);

  Mutex lock_;
  RegionTable table_;
  // The reservations that are all one hole, oldest first.
  std::array<Range, 64> unmapped_{};
  std::size_t unmapped_count_ = 0;
  std::size_t unmapped_bytes_ = 0;
};

inline constinit Global<Regions> global_regions;
inline Regions& regions() { return global_regions.get(); }

}  // namespace ebbtide::preload
