#include "guest/mmap.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "guest/pins.hpp"
#include "guest/report.hpp"
#include "guest/shared_memory.hpp"

namespace ebbtide::guest {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

bool is_page_aligned(const void* start) { return address_of(start) % sys::page_size() == 0; }

Range in_base_pages(const void* start, size_t size) {
  return managed_part(start, round_up(std::min(size, arena().size), sys::page_size()));
}

bool is_adoptable(const void* start, size_t size, int protection, int flags) {
  constexpr int kHarmless = MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK;
  return start == nullptr && protection == kReadWrite && (flags & ~kHarmless) == MAP_PRIVATE &&
         size >= smallest_managed.load(std::memory_order_relaxed);
}

// Calls `visit` for the part of the range in each of the engine's pages, until one fails.
template <class Visit>
int for_each_part(Range range, const Visit& visit) {
  const std::size_t page = guest().page_size();
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    if (visit(range.overlap({start, page})) != 0) return -1;
  }
  return 0;
}

// For a call that undoes or flushes what only a wired page can have.
template <class Call>
int on_wired_parts(const void* start, size_t size, const Call& call) {
  return for_each_part(in_base_pages(start, size), [&](Range part) {
    return guest().residency.is_wired(part) ? call(bytes_at(part.start), part.size) : 0;
  });
}

// The program's own mapping may replace a part of its own block, but not addresses that are free.
bool may_map_over(const void* start, size_t size, const char* call) {
  if (!is_managed(start)) return true;
  const Range range = in_base_pages(start, size);
  const auto is_free = [](Range part) {
    const std::size_t page = (part.start - arena().start) / guest().page_size();
    return guest().residency.occupancy().use(page).dead() ? -1 : 0;
  };
  if (range.size >= size && for_each_part(range, is_free) == 0) return wire(start, size, call);
  static std::atomic<bool> said;
  say_once(said, "refused a fixed mapping over paged addresses that the program has given up.");
  return false;
}

// MADV_DONTNEED: a file's pages go back to the file's bytes, and others to zeros.
int reset_contents(Range part) {
  const bool wired = guest().residency.is_wired(part);
  const std::optional<Address> original = guest().mappings.original(part.start);
  if (original && !EngineCall()->shows_file(part.start)) {
    if (wired) {  // the program may have protected it, and the kernel would give zeros
      static std::atomic<bool> said;
      say_once(said, "refused MADV_DONTNEED on a file's pages that were written, then protected.");
      return fail(EINVAL);
    }
    std::memcpy(bytes_at(part.start), bytes_at(*original), part.size);
  } else if (wired) {
    return static_cast<int>(sys::gate(SYS_madvise, part.start, part.size, long{MADV_DONTNEED}));
  } else if (!original) {
    require(EngineCall()->zero(part));
  }
  return 0;
}

}  // namespace

HOOK(void*, mmap,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  if (is_adoptable(start, size, protection, flags)) {
    Guest* self = join();
    if (void* adopted =
            self != nullptr ? self->mappings.adopt(size, descriptor, offset) : nullptr) {
      return adopted;
    }
  }
  if (is_managed(start)) {
    if ((flags & MAP_FIXED_NOREPLACE) != 0) return fail<void*>(EEXIST);
    if ((flags & MAP_FIXED) == 0) start = nullptr;
    if (!may_map_over(start, size, "mmap(MAP_FIXED)")) return fail<void*>(ENOMEM);
  }
  if ((flags & MAP_ANONYMOUS) != 0 && (protection & PROT_WRITE) != 0) note_unmanaged(size);
  if ((flags & MAP_SHARED) != 0 && (protection & PROT_WRITE) != 0) {
    expect_shared_memory((flags & MAP_ANONYMOUS) != 0 ? -1 : descriptor, size);
  }
  // The next allocator maps memory while it starts, when a look-up would re-enter it.
  if (link_mmap.resolved.load(std::memory_order_relaxed) != nullptr) {
    return NEXT(mmap)(start, size, protection, flags, descriptor, offset);
  }
  return bytes_at(
      sys::gate(SYS_mmap, start, size, long{protection}, long{flags}, long{descriptor}, offset));
}

HOOK(void*, mmap64,
     (void* start, size_t size, int protection, int flags, int descriptor, off_t offset)) {
  return hook_mmap(start, size, protection, flags, descriptor, offset);
}

HOOK(int, munmap, (void* start, size_t size)) {
  if (!is_managed(start)) return NEXT(munmap)(start, size);
  if (!is_page_aligned(start) || size == 0) return fail(EINVAL);
  guest().mappings.unmap(in_base_pages(start, size));
  return 0;
}

HOOK(void*, mremap, (void* start, size_t size, size_t new_size, int flags, void* target)) {
  const bool fixed = (flags & MREMAP_FIXED) != 0;
  if (fixed && !may_map_over(target, new_size, "mremap(MREMAP_FIXED)")) return fail<void*>(ENOMEM);
  if (!is_managed(start)) return NEXT(mremap)(start, size, new_size, flags, target);
  if (!is_page_aligned(start) || new_size == 0) return fail<void*>(EINVAL);
  const Range old = in_base_pages(start, size);
  const Range kept = in_base_pages(start, new_size);
  if ((flags & ~MREMAP_MAYMOVE) != 0 || new_size > old.size) {
    if ((flags & MREMAP_MAYMOVE) == 0) return fail<void*>(ENOMEM);
    if (const std::optional<void*> moved =
            guest().mappings.move_out(old, new_size, flags, target)) {
      return *moved;
    }
    static std::atomic<bool> said;
    say_once(said,
             "refused mremap(): of paged memory, only a whole file mapping can grow or move.");
    return fail<void*>(ENOMEM);
  }
  guest().mappings.unmap(Range::between(kept.end(), old.end()));
  return start;
}

HOOK(int, mprotect, (void* start, size_t size, int protection)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(mprotect)(start, size, protection);
  // Readable and writable is how it all looks already.
  if (protection == kReadWrite) {
    return on_wired_parts(
        start, size, [](void* at, size_t part) { return NEXT(mprotect)(at, part, kReadWrite); });
  }
  return wire(start, size, "mprotect()") ? NEXT(mprotect)(start, size, protection) : fail(ENOMEM);
}

HOOK(int, pkey_mprotect, (void* start, size_t size, int protection, int key)) {
  if (key == -1) return hook_mprotect(start, size, protection);
  if (!wire(start, size, "pkey_mprotect()")) return fail(ENOMEM);
  return NEXT(pkey_mprotect)(start, size, protection, key);
}

HOOK(int, msync, (void* start, size_t size, int flags)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(msync)(start, size, flags);
  return on_wired_parts(start, size,
                        [&](void* at, size_t part) { return NEXT(msync)(at, part, flags); });
}

HOOK(int, mincore, (void* start, size_t size, unsigned char* states)) {
  const Pins pins(states, size / sys::page_size() + 1);
  return NEXT(mincore)(start, size, states);
}

HOOK(int, madvise, (void* start, size_t size, int advice)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(madvise)(start, size, advice);
  // Numbers that older headers lack.
  constexpr int kDontNeedLocked = 24, kLastHint = 25;
  switch (advice) {
    case MADV_DONTNEED:
    case kDontNeedLocked: return for_each_part(in_base_pages(start, size), reset_contents);
    case MADV_DONTFORK:
    case MADV_WIPEONFORK:
      return wire(start, size, "madvise()") ? NEXT(madvise)(start, size, advice) : fail(ENOMEM);
    case MADV_DOFORK:
    case MADV_KEEPONFORK:
      return on_wired_parts(start, size,
                            [&](void* at, size_t part) { return NEXT(madvise)(at, part, advice); });
    default: return advice >= 0 && advice <= kLastHint && advice != MADV_REMOVE ? 0 : fail(EINVAL);
  }
}

HOOK(int, posix_madvise, (void* start, size_t size, int advice)) {
  return is_managed(start) && is_page_aligned(start) ? 0 : NEXT(posix_madvise)(start, size, advice);
}

}  // namespace ebbtide::guest
