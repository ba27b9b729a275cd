#include "preload/memory/anonymous_mappings.hpp"

#include "platform/files.hpp"
#include "preload/memory/anonymous_pages.hpp"
#include "preload/memory/anonymous_placement.hpp"

namespace ebbtide::preload::anonymous {
namespace {

// Numbers that older headers lack.
constexpr int kPopulateRead = 22, kPopulateWrite = 23, kDontNeedLocked = 24, kLastHint = 25;

thread_local constinit Range latest_mapping;

bool is_data(int protection) { return (protection & ~sys::kReadWrite) == 0; }

// Memory that can be written can also be read.
Mapping kind_for(int protection, Mapping inaccessible) {
  if (protection == PROT_NONE) return inaccessible;
  return protection == PROT_READ ? Mapping::kReadOnly : Mapping::kReadWrite;
}

// Coroutine libraries map a stack, and then either close its lowest pages or open all the others.
bool makes_guard_of_stack(Range range, int protection) {
  constexpr std::size_t kLargestGuard = 64 * kKiB, kLargestStack = 8 * kMiB + 2 * kLargestGuard;
  const Range stack = latest_mapping;
  if (stack.size > kLargestStack || stack.overlap(range).size != range.size) return false;
  const std::size_t below = range.start - stack.start, above = stack.end() - range.end();
  if (protection == PROT_NONE) return below == 0 && above != 0 && range.size <= kLargestGuard;
  return protection == sys::kReadWrite && below != 0 && std::max(below, above) <= kLargestGuard;
}

enum class AtHole : bool { kStop, kGoOn };

// Visits each mapped run until one fails. As in the kernel, a hole makes the whole call fail.
template <class Visit>
long for_each_mapped(Range range, AtHole at_hole, const Visit& visit) {
  bool has_hole = false;
  long result = 0;
  table().for_each_in(range.overlap(zone()), [&](Run run) {
    if (result != 0 || (has_hole && at_hole == AtHole::kStop)) return;
    has_hole = has_hole || !is_mapped(run.kind);
    if (is_mapped(run.kind)) result = visit(run);
  });
  return result == 0 && (has_hole || range.end() > zone().end()) ? -ENOMEM : result;
}

long advise_paged(Run run, int advice) {
  switch (advice) {
    case MADV_DONTNEED:
    case MADV_FREE:
    case kDontNeedLocked:
      if (run.kind == Mapping::kNoAccess) {
        replace(run.range, Mapping::kReserved);
      } else if (may_hold_data(run.kind)) {
        drop(run.range);
      }
      return 0;
    case MADV_REMOVE: return -EINVAL;
    case kPopulateRead: return is_readable(run.kind) ? 0 : -EINVAL;
    case kPopulateWrite: return run.kind == Mapping::kReadWrite ? 0 : -EINVAL;
    case MADV_DONTFORK:
    case MADV_WIPEONFORK: break;
    default:
      if (advice <= kLastHint) return 0;
  }
  hand_over(run.range);
  return sys::advise(run.range, advice);
}

}  // namespace

std::optional<Address> map(Address hint, std::size_t size, int protection) {
  const ZoneLock locked;
  const Range range = open_zone() ? place(hint, size) : Range{};
  if (range.empty()) return std::nullopt;
  change_kind(range, kind_for(protection, Mapping::kReserved));
  latest_mapping = range;
  return range.start;
}

long map_fixed(Range range, const MapRequest& request, bool is_paged) {
  if ((request.flags & MAP_ANONYMOUS) == 0 && sys::open_flags(request.descriptor) < 0)
    return -EBADF;
  const ZoneLock locked;
  if ((request.flags & MAP_FIXED_NOREPLACE) != 0 && !is_vacant(range)) return -EEXIST;
  if (range.end() > zone().end()) return -ENOMEM;
  if (is_paged) {
    replace(range, kind_for(request.protection, Mapping::kReserved));
    return static_cast<long>(range.start);
  }
  const int flags = (request.flags & ~MAP_FIXED_NOREPLACE) | MAP_FIXED;
  return give_to_kernel(range, [&] {
    return sys::map(range, request.protection, flags, request.descriptor, request.offset);
  });
}

long unmap(Range range) {
  if (range.size > 256 * kTiB) return -EINVAL;  // it ends beyond all addresses
  const ZoneLock locked;
  replace(range.overlap(zone()), Mapping::kHole);
  return 0;
}

long protect(Range range, int protection, int key) {
  const ZoneLock locked;
  if (makes_guard_of_stack(range, protection)) hand_over(latest_mapping);
  latest_mapping = {};
  return for_each_mapped(range, AtHole::kStop, [&](Run run) {
    if (run.kind == Mapping::kKernel || !is_data(protection) || key != -1) {
      hand_over(run.range);
      return key == -1 ? sys::protect(run.range, protection)
                       : sys::protect_with_key(run.range, protection, key);
    }
    const Mapping kind = kind_for(protection, Mapping::kNoAccess);
    if (protection_of(kind) != protection_of(run.kind)) change_kind(run.range, kind);
    return 0L;
  });
}

long advise(Range range, int advice) {
  // With no length, the kernel only checks that it knows the advice.
  if (const long known = sys::advise({range.start, 0}, advice); known != 0) return known;
  const bool populates = advice == kPopulateRead || advice == kPopulateWrite;
  const ZoneLock locked;
  return for_each_mapped(range, populates ? AtHole::kStop : AtHole::kGoOn, [&](Run run) {
    return run.kind == Mapping::kKernel ? sys::advise(run.range, advice)
                                        : advise_paged(run, advice);
  });
}

bool is_all_mapped(Range range) {
  return range.end() <= zone().end() && table().read([&] {
    return !table().any_in(range, [](Mapping kind) { return !is_mapped(kind); });
  });
}

}  // namespace ebbtide::preload::anonymous
