// The calls that change mappings. In the arena they would tear frames apart, so each is either
// carried out by the engine, or passed on after its range has been wired. The zone of anonymous
// mappings has calls of its own.

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "platform/memory.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/engine/failures.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/zone_calls.hpp"
#include "preload/memory/anonymous_choice.hpp"
#include "preload/memory/anonymous_mappings.hpp"
#include "preload/memory/pins.hpp"
#include "preload/memory/regions.hpp"
#include "preload/process/growth.hpp"
#include "preload/process/join.hpp"
#include "preload/support/dispatch.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

using anonymous::is_in_zone;
using Protection = Region::Protection;

Range managed_pages(const void* start, size_t size) {
  return managed_part(start, round_up(std::min(size, arena().size), sys::page_size()));
}

bool touches_reservation(const void* start, size_t size) {
  return is_managed(start) && regions().overlaps_reservation(requested_pages(start, size));
}

bool is_pageable_file(const void* start, size_t size, int protection, int flags) {
  constexpr int kHarmless = MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK;
  return start == nullptr && protection == sys::kReadWrite && (flags & ~kHarmless) == MAP_PRIVATE &&
         size >= smallest_managed.load(std::memory_order_relaxed);
}

// Calls `visit` for the part of the range in each of the engine's pages, until one fails.
template <class Visit>
int for_each_part(Range range, const Visit& visit) {
  const std::size_t page = engine().page_size();
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    if (visit(range.overlap({start, page})) != 0) return -1;
  }
  return 0;
}

enum class AtHole : std::uint8_t { kStop, kGoOn };

// Calls `visit` for each region that is not a hole, until one call fails.
// As in the kernel, a hole makes the whole call fail.
template <class Visit>
int for_each_mapped(const void* start, size_t size, AtHole at_hole, const Visit& visit) {
  bool has_hole = false;
  for (Range rest = requested_pages(start, size); !rest.empty();) {
    const Region region = regions().first_in(rest);
    rest = Range::between(region.range.end(), rest.end());
    if (region.is_hole()) {
      has_hole = true;
      if (at_hole == AtHole::kStop) break;
    } else if (visit(region) != 0) {
      return -1;
    }
  }
  return has_hole ? fail(ENOMEM) : 0;
}

// For a call that undoes or flushes what only a wired page can have.
template <class Call>
int on_wired_parts(Range range, const Call& call) {
  return for_each_part(managed_pages(bytes_at(range.start), range.size), [&](Range part) {
    return engine().residency.is_wired(part) ? call(bytes_at(part.start), part.size) : 0;
  });
}

// The program's own mapping may replace a part of its own block, but not addresses that are free.
bool may_map_over(const void* start, size_t size, const char* call) {
  if (!is_managed(start)) return true;
  const Range range = managed_pages(start, size);
  const auto is_free = [](Range part) {
    const std::size_t page = (part.start - arena().start) / engine().page_size();
    return engine().residency.occupancy().use(page).is_free() ? -1 : 0;
  };
  if (range.size >= size && for_each_part(range, is_free) == 0) return wire(start, size, call);
  static std::atomic<bool> said;
  say_once(said, "refused a fixed mapping over paged addresses that the program has given up.");
  return false;
}

// MADV_DONTNEED within one page: a file's pages go back to the file's bytes, and others to zeros.
int reset_contents(Range part, const Region& region) {
  const bool is_file = region.kind == Region::Kind::kFile;
  if (is_file && !EngineCall()->shows_file(part.start)) {
    if (!region.is_read_write()) {  // it cannot be rewritten, and the kernel would give zeros
      static std::atomic<bool> said;
      say_once(said, "refused MADV_DONTNEED on a file's pages that were written, then protected.");
      return fail(EINVAL);
    }
    std::memcpy(bytes_at(part.start), bytes_at(part.start + region.to_original), part.size);
  } else if (engine().residency.is_wired(part)) {
    return static_cast<int>(sys::gate(SYS_madvise, part.start, part.size, long{MADV_DONTNEED}));
  } else if (!is_file) {
    require(EngineCall()->zero(part));
  }
  return 0;
}

// `call(start, size)` is the kernel's, and is made only on pages that are wired.
template <class Call>
int protect(void* start, size_t size, Protection protection, const char* name, const Call& call) {
  // Pages that are not wired already look readable and writable, so that needs no wire.
  const bool needs_wire = protection != Protection::kReadWrite;
  return for_each_mapped(start, size, AtHole::kStop, [&](const Region& region) {
    const Range part = region.range;
    if (needs_wire && !wire(bytes_at(part.start), part.size, name)) return fail(ENOMEM);
    const int result =
        needs_wire ? call(bytes_at(part.start), part.size) : on_wired_parts(part, call);
    if (result == 0 && region.kind != Region::Kind::kHeap)
      regions().set_protection(part, protection);
    return result;
  });
}

// If the process is at the kernel's limit on mappings, the engine gives up some of its own.
bool free_some_mappings() {
  if (!has_joined() || is_vfork_child()) return false;
  const long probe = sys::map({0, 1}, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS);
  if (probe >= 0) sys::unmap(bytes_at(probe), 1);
  return probe == -ENOMEM && EngineCall()->give_up_mappings();
}

bool are_valid_for_remap(Range from, Range to, int flags) {
  const bool is_fixed = (flags & MREMAP_FIXED) != 0, keeps = (flags & sys::kKeepSourceMapped) != 0;
  return (flags & ~(MREMAP_MAYMOVE | MREMAP_FIXED | sys::kKeepSourceMapped)) == 0 &&
         is_page_aligned(bytes_at(from.start)) && !to.empty() &&
         (!(is_fixed || keeps) || (flags & MREMAP_MAYMOVE) != 0) &&
         (!keeps || from.size == to.size) &&
         (!is_fixed || (is_page_aligned(bytes_at(to.start)) && from.overlap(to).empty()));
}

// mmap() on behalf of the code at `caller`.
void* map_for(const void* caller, void* start, size_t size, int protection, int flags,
              int descriptor, off_t offset);

}  // namespace

HOOK(void*, mmap,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  return map_for(__builtin_return_address(0), start, size, protection, flags, descriptor, offset);
}

HOOK(void*, mmap64,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  return map_for(__builtin_return_address(0), start, size, protection, flags, descriptor, offset);
}

HOOK(int, munmap, (void* start, size_t size)) {
  if (!is_managed(start)) return UNTRAPPED(munmap)(start, size);
  if (!is_page_aligned(start) || size == 0) return fail(EINVAL);
  if (is_in_zone(start)) {
    anonymous::note_unmapped(address_of(start));
    return as_libc_result(anonymous::unmap(requested_pages(start, size)));
  }
  regions().unmap(requested_pages(start, size));
  return 0;
}

HOOK(void*, mremap, (void* start, size_t size, size_t new_size, int flags, void* target)) {
  const bool fixed = (flags & MREMAP_FIXED) != 0;
  const bool may_move = (flags & MREMAP_MAYMOVE) != 0;
  if (!is_managed(start) && !(fixed && is_managed(target))) {
    return UNTRAPPED(mremap)(start, size, new_size, flags, target);
  }
  const Range from = requested_pages(start, size);
  const Range to = requested_pages(fixed ? target : start, new_size);
  if (!are_valid_for_remap(from, to, flags)) return fail<void*>(EINVAL);
  if (is_in_zone(start) || is_in_zone(bytes_at(to.start))) return remap_with_zone(from, to, flags);
  if ((flags & ~MREMAP_MAYMOVE) == 0 && (to.size <= from.size || !may_move)) {
    if (regions().first_in({from.start, 1}).is_hole()) return fail<void*>(EFAULT);
    if (to.size > from.size) return fail<void*>(ENOMEM);
    regions().unmap(Range::between(to.end(), from.end()));
    return start;
  }
  if (fixed && !touches_reservation(target, new_size) &&
      !may_map_over(target, new_size, "mremap(MREMAP_FIXED)")) {
    return fail<void*>(ENOMEM);
  }
  return regions().move(from, to.size, flags, to.start);
}

HOOK(int, mprotect, (void* start, size_t size, int protection)) {
  if (!is_managed(start) || !is_page_aligned(start))
    return UNTRAPPED(mprotect)(start, size, protection);
  if (changes_zone(start, size)) {
    return as_libc_result(anonymous::protect(requested_pages(start, size), protection, -1));
  }
  return protect(start, size,
                 protection == sys::kReadWrite ? Protection::kReadWrite : Protection::kOther,
                 "mprotect()",
                 [&](void* at, size_t part) { return UNTRAPPED(mprotect)(at, part, protection); });
}

HOOK(int, pkey_mprotect, (void* start, size_t size, int protection, int key)) {
  if (key == -1) return hook_mprotect(start, size, protection);
  const auto call = [&](void* at, size_t part) {
    return UNTRAPPED(pkey_mprotect)(at, part, protection, key);
  };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  if (changes_zone(start, size)) {
    return as_libc_result(anonymous::protect(requested_pages(start, size), protection, key));
  }
  return protect(start, size, Protection::kOther, "pkey_mprotect()", call);
}

HOOK(int, msync, (void* start, size_t size, int flags)) {
  const auto call = [&](void* at, size_t part) { return UNTRAPPED(msync)(at, part, flags); };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  if (is_in_zone(start)) return call_unless_hole(start, size, call);
  return for_each_mapped(start, size, AtHole::kGoOn,
                         [&](const Region& region) { return on_wired_parts(region.range, call); });
}

HOOK(int, mincore, (void* start, size_t size, unsigned char* states)) {
  const Pins pins(states, size / sys::page_size() + 1);
  return call_unless_hole(start, size, [&](void* at, size_t part) {
    unsigned char* const first = states + (address_of(at) - address_of(start)) / sys::page_size();
    const int result = NEXT(mincore)(at, part, first);
    if (result != 0 && errno == ENOMEM && changes_zone(at, part)) *first = 0;
    return result;
  });
}

HOOK(int, munlock, (const void* start, size_t size)) {
  return call_unless_hole(start, size, UNTRAPPED(munlock));
}

HOOK(int, madvise, (void* start, size_t size, int advice)) {
  const auto call = [&](void* at, size_t part) { return UNTRAPPED(madvise)(at, part, advice); };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  if (changes_zone(start, size)) {
    return as_libc_result(anonymous::advise(requested_pages(start, size), advice));
  }
  // Numbers that older headers lack.
  constexpr int kDontNeedLocked = 24, kLastHint = 25;
  return for_each_mapped(start, size, AtHole::kGoOn, [&](const Region& region) {
    const Range part = region.range;
    void* const at = bytes_at(part.start);
    if (region.kind == Region::Kind::kForeign) return call(at, part.size);
    switch (advice) {
      case MADV_DONTNEED:
      case kDontNeedLocked:
        return for_each_part(managed_pages(at, part.size),
                             [&](Range in_page) { return reset_contents(in_page, region); });
      case MADV_DONTFORK:
      case MADV_WIPEONFORK:
        return wire(at, part.size, "madvise()") ? call(at, part.size) : fail(ENOMEM);
      case MADV_DOFORK:
      case MADV_KEEPONFORK: return on_wired_parts(part, call);
      default:
        return advice >= 0 && advice <= kLastHint && advice != MADV_REMOVE ? 0 : fail(EINVAL);
    }
  });
}

HOOK(int, posix_madvise, (void* start, size_t size, int advice)) {
  return is_managed(start) && is_page_aligned(start)
             ? 0
             : UNTRAPPED(posix_madvise)(start, size, advice);
}

namespace {

void* map_for(const void* caller, void* start, size_t size, int protection, int flags,
              int descriptor, off_t offset) {
  if (const auto result =
          map_in_zone(start, size, {protection, flags, descriptor, offset}, caller)) {
    return as_libc_result<void*>(*result);
  }
  if (is_pageable_file(start, size, protection, flags) && join()) {
    if (void* mapped = regions().map_file(size, descriptor, offset)) return mapped;
  }
  if (is_managed(start)) {
    if ((flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == 0) {
      start = nullptr;
    } else if (!is_page_aligned(start) || size == 0) {
      return fail<void*>(EINVAL);
    } else if (touches_reservation(start, size)) {
      return regions().map_fixed(requested_pages(start, size),
                                 {protection, flags, descriptor, offset});
    } else if ((flags & MAP_FIXED_NOREPLACE) != 0) {
      return fail<void*>(EEXIST);
    } else if (!may_map_over(start, size, "mmap(MAP_FIXED)")) {
      return fail<void*>(ENOMEM);
    }
  }
  const auto call = [&] {
    // The next allocator maps memory while it starts, when a look-up would re-enter it.
    if (link_mmap.resolved.load(std::memory_order_relaxed) != nullptr) {
      const PassingOn passing_on;
      return UNTRAPPED(mmap)(start, size, protection, flags, descriptor, offset);
    }
    return static_cast<void*>(bytes_at(
        sys::gate(SYS_mmap, start, size, long{protection}, long{flags}, long{descriptor}, offset)));
  };
  return with_claim(prepare_for_mapping(size, protection, flags, descriptor, offset), [&] {
    void* mapped = call();
    while (mapped == MAP_FAILED && errno == ENOMEM && free_some_mappings()) mapped = call();
    return mapped;
  });
}

}  // namespace
}  // namespace ebbtide::preload
