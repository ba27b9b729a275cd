#include "preload/mmap.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "preload/growth.hpp"
#include "preload/pins.hpp"
#include "preload/report.hpp"
#include "preload/signals.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

bool is_page_aligned(const void* start) { return address_of(start) % sys::page_size() == 0; }

Range in_base_pages(const void* start, size_t size) {
  return managed_part(start, round_up(std::min(size, arena().size), sys::page_size()));
}

// Unlike in_base_pages(), this includes addresses that were never used. No end wraps around.
Range requested_pages(const void* start, size_t size) {
  constexpr std::size_t kBeyondAnyMapping = SIZE_MAX / 4;
  return {address_of(start), round_up(std::min(size, kBeyondAnyMapping), sys::page_size())};
}

bool touches_reservation(const void* start, size_t size) {
  return is_managed(start) && process().mappings.first_in(requested_pages(start, size));
}

bool is_adoptable(const void* start, size_t size, int protection, int flags) {
  constexpr int kHarmless = MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK;
  return start == nullptr && protection == kReadWrite && (flags & ~kHarmless) == MAP_PRIVATE &&
         size >= smallest_managed.load(std::memory_order_relaxed);
}

// Calls `visit` for the part of the range in each of the engine's pages, until one fails.
template <class Visit>
int for_each_part(Range range, const Visit& visit) {
  const std::size_t page = process().page_size();
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    if (visit(range.overlap({start, page})) != 0) return -1;
  }
  return 0;
}

enum class AtHole : std::uint8_t { kStop, kGoOn };

// Calls `visit(part, mapping)` for each part that is no hole, until one fails. A part of a block
// has no mapping. As in the kernel, a hole makes the whole call fail.
template <class Visit>
int for_each_mapped(const void* start, size_t size, AtHole at_hole, const Visit& visit) {
  bool has_hole = false;
  for (Range rest = requested_pages(start, size); !rest.empty();) {
    std::optional<Mapping> mapping = process().mappings.first_in(rest);
    Range part = mapping ? mapping->range : rest;
    if (part.start != rest.start) {
      part = Range::between(rest.start, part.start);
      mapping.reset();
    }
    rest = Range::between(part.end(), rest.end());
    if (mapping && mapping->is_hole()) {
      has_hole = true;
      if (at_hole == AtHole::kStop) break;
    } else if (visit(part, mapping) != 0) {
      return -1;
    }
  }
  return has_hole ? fail(ENOMEM) : 0;
}

// For a call that undoes or flushes what only a wired page can have.
template <class Call>
int on_wired_parts(Range range, const Call& call) {
  return for_each_part(in_base_pages(bytes_at(range.start), range.size), [&](Range part) {
    return process().residency.is_wired(part) ? call(bytes_at(part.start), part.size) : 0;
  });
}

// The program's own mapping may replace a part of its own block, but not addresses that are free.
bool may_map_over(const void* start, size_t size, const char* call) {
  if (!is_managed(start)) return true;
  const Range range = in_base_pages(start, size);
  const auto is_free = [](Range part) {
    const std::size_t page = (part.start - arena().start) / process().page_size();
    return process().residency.occupancy().use(page).is_free() ? -1 : 0;
  };
  if (range.size >= size && for_each_part(range, is_free) == 0) return wire(start, size, call);
  static std::atomic<bool> said;
  say_once(said, "refused a fixed mapping over paged addresses that the program has given up.");
  return false;
}

// MADV_DONTNEED within one page: a file's pages go back to the file's bytes, and others to zeros.
int reset_contents(Range part, const std::optional<Mapping>& mapping) {
  const bool is_file = mapping && mapping->kind == Mapping::Kind::kFile;
  if (is_file && !EngineCall()->shows_file(part.start)) {
    if (mapping->is_protected) {  // it cannot be rewritten, and the kernel would give zeros
      static std::atomic<bool> said;
      say_once(said, "refused MADV_DONTNEED on a file's pages that were written, then protected.");
      return fail(EINVAL);
    }
    std::memcpy(bytes_at(part.start), bytes_at(part.start + mapping->to_original), part.size);
  } else if (process().residency.is_wired(part)) {
    return static_cast<int>(sys::gate(SYS_madvise, part.start, part.size, long{MADV_DONTNEED}));
  } else if (!is_file) {
    require(EngineCall()->zero(part));
  }
  return 0;
}

// `call(start, size)` is the kernel's, and is made only on pages that are wired.
template <class Call>
int protect(void* start, size_t size, bool is_read_write, const char* name, const Call& call) {
  return for_each_mapped(start, size, AtHole::kStop, [&](Range part, const auto& mapping) {
    // Readable and writable is how it all looks already.
    if (!is_read_write && !wire(bytes_at(part.start), part.size, name)) return fail(ENOMEM);
    const int result =
        is_read_write ? on_wired_parts(part, call) : call(bytes_at(part.start), part.size);
    if (result == 0 && mapping) process().mappings.note_protection(part, !is_read_write);
    return result;
  });
}

// If the process is at the kernel's limit on mappings, the engine gives up some of its own.
bool free_some_mappings() {
  if (!has_joined() || is_vfork_child()) return false;
  const long probe = sys::call(SYS_mmap, 0, 1, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (probe >= 0) sys::unmap(bytes_at(probe), 1);
  return probe == -ENOMEM && EngineCall()->give_up_mappings();
}

}  // namespace

HOOK(void*, mmap,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  if (is_adoptable(start, size, protection, flags)) {
    Process* self = join();
    if (void* adopted =
            self != nullptr ? self->mappings.adopt(size, descriptor, offset) : nullptr) {
      return adopted;
    }
  }
  if (is_managed(start)) {
    if ((flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) == 0) {
      start = nullptr;
    } else if (!is_page_aligned(start) || size == 0) {
      return fail<void*>(EINVAL);
    } else if (touches_reservation(start, size)) {
      return process().mappings.map_fixed(requested_pages(start, size),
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
      return NEXT(mmap)(start, size, protection, flags, descriptor, offset);
    }
    return static_cast<void*>(bytes_at(
        sys::gate(SYS_mmap, start, size, long{protection}, long{flags}, long{descriptor}, offset)));
  };
  return with_room(prepare_for_mapping(size, protection, flags, descriptor, offset), [&] {
    void* mapped = call();
    while (mapped == MAP_FAILED && errno == ENOMEM && free_some_mappings()) mapped = call();
    return mapped;
  });
}

HOOK(void*, mmap64,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  return hook_mmap(start, size, protection, flags, descriptor, offset);
}

HOOK(int, munmap, (void* start, size_t size)) {
  if (!is_managed(start)) return NEXT(munmap)(start, size);
  if (!is_page_aligned(start) || size == 0) return fail(EINVAL);
  process().mappings.unmap(requested_pages(start, size));
  return 0;
}

HOOK(void*, mremap, (void* start, size_t size, size_t new_size, int flags, void* target)) {
  const bool fixed = (flags & MREMAP_FIXED) != 0;
  const bool may_move = (flags & MREMAP_MAYMOVE) != 0;
  if (!is_managed(start) && !(fixed && is_managed(target))) {
    return NEXT(mremap)(start, size, new_size, flags, target);
  }
  const Range from = requested_pages(start, size);
  const Range to = requested_pages(fixed ? target : start, new_size);
  if (!is_page_aligned(start) || to.empty() ||
      (fixed && (!may_move || !is_page_aligned(target) || !from.overlap(to).empty()))) {
    return fail<void*>(EINVAL);
  }
  if ((flags & ~MREMAP_MAYMOVE) == 0 && (to.size <= from.size || !may_move)) {
    const std::optional<Mapping> first = process().mappings.first_in({from.start, 1});
    if (first && first->is_hole()) return fail<void*>(EFAULT);
    if (to.size > from.size) return fail<void*>(ENOMEM);
    process().mappings.unmap(Range::between(to.end(), from.end()));
    return start;
  }
  if (fixed && !touches_reservation(target, new_size) &&
      !may_map_over(target, new_size, "mremap(MREMAP_FIXED)")) {
    return fail<void*>(ENOMEM);
  }
  return process().mappings.move(from, to.size, flags, to.start);
}

HOOK(int, mprotect, (void* start, size_t size, int protection)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(mprotect)(start, size, protection);
  return protect(start, size, protection == kReadWrite, "mprotect()",
                 [&](void* at, size_t part) { return NEXT(mprotect)(at, part, protection); });
}

HOOK(int, pkey_mprotect, (void* start, size_t size, int protection, int key)) {
  if (key == -1) return hook_mprotect(start, size, protection);
  const auto call = [&](void* at, size_t part) {
    return NEXT(pkey_mprotect)(at, part, protection, key);
  };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  return protect(start, size, false, "pkey_mprotect()", call);
}

HOOK(int, msync, (void* start, size_t size, int flags)) {
  const auto call = [&](void* at, size_t part) { return NEXT(msync)(at, part, flags); };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  return for_each_mapped(start, size, AtHole::kGoOn,
                         [&](Range part, const auto&) { return on_wired_parts(part, call); });
}

HOOK(int, mincore, (void* start, size_t size, unsigned char* states)) {
  const Pins pins(states, size / sys::page_size() + 1);
  return NEXT(mincore)(start, size, states);
}

HOOK(int, madvise, (void* start, size_t size, int advice)) {
  const auto call = [&](void* at, size_t part) { return NEXT(madvise)(at, part, advice); };
  if (!is_managed(start) || !is_page_aligned(start)) return call(start, size);
  // Numbers that older headers lack.
  constexpr int kDontNeedLocked = 24, kLastHint = 25;
  return for_each_mapped(start, size, AtHole::kGoOn, [&](Range part, const auto& mapping) {
    void* const at = bytes_at(part.start);
    if (mapping && mapping->kind == Mapping::Kind::kKernel) return call(at, part.size);
    switch (advice) {
      case MADV_DONTNEED:
      case kDontNeedLocked:
        return for_each_part(in_base_pages(at, part.size),
                             [&](Range in_page) { return reset_contents(in_page, mapping); });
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
  return is_managed(start) && is_page_aligned(start) ? 0 : NEXT(posix_madvise)(start, size, advice);
}

}  // namespace ebbtide::preload
