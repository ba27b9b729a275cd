// What the pages of the zone hold, and when they are live to the engine.
//
// A page is live only from its first touch until the program gives back all of it, so a mapping
// costs nothing for its size. Whatever the program has not mapped in a live page is zeros.
//
// Ranges are whole base pages of the zone. Every call needs a ZoneLock, and may take the pool lock
// and the residency lock. None uses malloc or starts a thread.
#pragma once

#include "preload/engine/engine.hpp"
#include "preload/memory/regions.hpp"

namespace ebbtide::preload::anonymous {

// These two need no lock, but a process that has joined.
inline const MappingTable& table() { return engine().masked_backend.table(); }
inline Range zone() { return table().zone(); }

// The regions lock, with every signal blocked. So its holder touches only memory that it has
// pinned.
class ZoneLock {
 private:
  EngineCall call_;
  Locked locked_{regions().lock()};
};

// Takes the zone from the heap at the first call. False if there is none.
bool open_zone();

// Makes the pages under the range live.
void touch(Range range);
// Changes the kind to any but kKernel, and keeps what the frames hold.
void change_kind(Range range, Mapping kind);
// The same, but it forgets the contents.
void replace(Range range, Mapping kind);
// Forgets the contents.
void drop(Range range);
// Makes what is paged in the range the kernel's own memory, with its contents and protection.
// With kLater it takes no pool lock, and the pages stay live until they are unmapped.
enum class Release : bool { kNow, kLater };
void hand_over(Range range, Release release = Release::kNow);
// Moves readable contents to writable zeros, which may lie outside the arena.
void move_contents(Range from, Address to);

// No page under the range is split during this scope.
class WholePages {
 public:
  explicit WholePages(Range range);
  WholePages(const WholePages&) = delete;
  WholePages& operator=(const WholePages&) = delete;
  ~WholePages() { engine().masked_backend.keep_whole({}); }
};

// `map()` has the kernel put a mapping there, and returns its start or a negative errno. If it
// fails, the range is as it was.
template <class Map>
long give_to_kernel(Range range, const Map& map) {
  long result = 0;
  {
    const WholePages whole(range);
    result = engine().masked_backend.give_to_kernel(range, map);
  }
  if (result >= 0) drop(range);
  return result;
}

}  // namespace ebbtide::preload::anonymous
