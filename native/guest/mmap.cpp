#include "guest/mmap.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "guest/pins.hpp"
#include "guest/report.hpp"

namespace ebbtide::guest {
namespace {

constexpr int kReadWrite = PROT_READ | PROT_WRITE;

template <class Result = int>
Result fail(int error) {
  errno = error;
  return (Result)-1;
}

bool is_page_aligned(const void* start) { return address_of(start) % sys::page_size() == 0; }

Range in_base_pages(const void* start, size_t size) {
  return managed_part(start, round_up(std::min(size, arena().size), sys::page_size()));
}

bool is_adoptable(const void* start, size_t size, int protection, int flags) {
  constexpr int kHarmless = MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK;
  return start == nullptr && protection == kReadWrite && (flags & ~kHarmless) == MAP_PRIVATE &&
         size >= smallest_managed.load(std::memory_order_relaxed);
}

// MADV_DONTNEED: a file's pages go back to the file's bytes, and others to zeros.
int reset_contents(Range range) {
  const std::size_t page = guest().page_size();
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    const Range part = range.overlap({start, page});
    if (guest().residency.is_wired(part)) {
      const long result = sys::call(SYS_madvise, part.start, part.size, MADV_DONTNEED);
      if (result < 0) return fail(static_cast<int>(-result));
    } else if (const std::optional<Address> original = guest().mappings.original(part.start)) {
      if (EngineCall()->shows_file(part.start)) continue;
      std::memcpy(bytes_at(part.start), bytes_at(*original), part.size);
    } else {
      require(EngineCall()->zero(part));
    }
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
    if (!wire(start, size, "mmap(MAP_FIXED)")) return fail<void*>(ENOMEM);
  }
  if ((flags & MAP_ANONYMOUS) != 0 && (protection & PROT_WRITE) != 0) note_unmanaged(size);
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
  if (fixed && !wire(target, new_size, "mremap(MREMAP_FIXED)")) return fail<void*>(ENOMEM);
  if (!is_managed(start)) return NEXT(mremap)(start, size, new_size, flags, target);
  if (!is_page_aligned(start) || new_size == 0) return fail<void*>(EINVAL);
  const Range old = in_base_pages(start, size);
  const Range kept = in_base_pages(start, new_size);
  if ((flags & ~MREMAP_MAYMOVE) != 0 || new_size > old.size) {
    static std::atomic<bool> said;
    say_once(said, "refused mremap(): paged memory can shrink, but cannot grow or move.");
    return fail<void*>(ENOMEM);
  }
  guest().mappings.unmap(Range::between(kept.end(), old.end()));
  return start;
}

HOOK(int, mprotect, (void* start, size_t size, int protection)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(mprotect)(start, size, protection);
  // Readable and writable is how it all looks already.
  if (protection == kReadWrite && !guest().residency.is_wired(in_base_pages(start, size))) return 0;
  return wire(start, size, "mprotect()") ? NEXT(mprotect)(start, size, protection) : fail(ENOMEM);
}

HOOK(int, madvise, (void* start, size_t size, int advice)) {
  if (!is_managed(start) || !is_page_aligned(start)) return NEXT(madvise)(start, size, advice);
  switch (advice) {
    case MADV_DONTNEED: return reset_contents(in_base_pages(start, size));
    case MADV_DONTFORK:
    case MADV_WIPEONFORK:
      return wire(start, size, "madvise()") ? NEXT(madvise)(start, size, advice) : fail(ENOMEM);
    case MADV_DOFORK:
    case MADV_KEEPONFORK: return NEXT(madvise)(start, size, advice);
    default: return 0;  // the rest are hints
  }
}

HOOK(int, posix_madvise, (void* start, size_t size, int advice)) {
  return is_managed(start) && is_page_aligned(start) ? 0 : NEXT(posix_madvise)(start, size, advice);
}

}  // namespace ebbtide::guest
