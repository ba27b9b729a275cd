// mremap() in the zone. A paged mapping grows in place if it can, and is copied if not.
#include "preload/memory/anonymous_mappings.hpp"
#include "preload/memory/anonymous_pages.hpp"
#include "preload/memory/anonymous_placement.hpp"

namespace ebbtide::preload::anonymous {
namespace {

// The kernel would have merged paged neighbours that have the same protection.
bool is_one_mapping(Range range, Mapping first) {
  return range.end() <= zone().end() && !table().any_in(range, [&](Mapping kind) {
    return is_paged(first) ? !is_paged(kind) || protection_of(kind) != protection_of(first)
                           : kind != first;
  });
}

Mapping when_empty(Mapping kind) { return kind == Mapping::kNoAccess ? Mapping::kReserved : kind; }

// What has been handed over is several mappings to the kernel, of which only the last can grow.
Range last_page_of(Range range) {
  const std::size_t size = std::min(range.size, sys::page_size());
  return {range.end() - size, size};
}

long grow_in_place(Range from, std::size_t new_size, Mapping kind) {
  const Range growth = Range::between(from.end(), from.start + new_size);
  if (!is_vacant(growth)) return -ENOMEM;
  if (kind != Mapping::kKernel) {
    change_kind(growth, when_empty(kind));
    return static_cast<long>(from.start);
  }
  return give_to_kernel(growth, [&] {
    sys::unmap(bytes_at(growth.start), growth.size);
    const Range last = last_page_of(from);
    const long result = sys::remap(last, {0, last.size + growth.size}, 0);
    if (result >= 0) return static_cast<long>(from.start);
    sys::map_zeros_over(growth, PROT_NONE);
    return result;
  });
}

long move_kernels_memory(Range from, Range to, int flags) {
  const long result = sys::remap(from, to, flags);
  if (result != -EFAULT || !zone().contains(from.start)) return result;
  const Range last = last_page_of(from), rest = Range::between(from.start, last.start);
  const long moved = sys::remap(last, Range::between(to.start + rest.size, to.end()), flags);
  if (moved < 0) return moved;
  if (!rest.empty()) require(status_of(sys::move_each(rest, to.start, flags), Failure::kMapping));
  return static_cast<long>(to.start);
}

long move_by_kernel(Range from, Range to, int flags) {
  const auto move = [&] { return move_kernels_memory(from, to, flags | MREMAP_FIXED); };
  return zone().contains(to.start) ? give_to_kernel(to, move) : move();
}

long move_paged(Range from, Range to, Mapping kind) {
  const bool stays_paged = zone().contains(to.start);
  if (stays_paged) {
    replace(to, Mapping::kReadWrite);
  } else if (const long mapped = sys::map_zeros_over(to, sys::kReadWrite); mapped < 0) {
    return mapped;
  }
  if (!is_readable(kind)) change_kind(from, Mapping::kReadOnly);
  move_contents(from, to.start);
  if (stays_paged) {
    change_kind(to, is_readable(kind) ? kind : Mapping::kNoAccess);
  } else {
    require(status_of(sys::protect(to, protection_of(kind)), Failure::kMapping));
  }
  return static_cast<long>(to.start);
}

long move(Range from, Range to, int flags, Mapping kind) {
  const Range kept{from.start, std::min(from.size, to.size)};
  const long result =
      kind == Mapping::kKernel ? move_by_kernel(kept, to, flags) : move_paged(kept, to, kind);
  if (result < 0) return result;
  if ((flags & sys::kKeepSourceMapped) == 0) {
    replace(from.overlap(zone()), Mapping::kHole);
  } else if (kind != Mapping::kKernel) {
    replace(from, when_empty(kind));
  }
  return result;
}

long move_anywhere(Range from, std::size_t new_size, int flags, Mapping kind,
                   Destination destination) {
  if (destination == Destination::kAnywhere) {
    if (const Range to = place(0, new_size); !to.empty()) return move(from, to, flags, kind);
  }
  const long start = sys::map({0, new_size}, PROT_NONE, sys::kLazyZeros);
  if (start < 0) return start;
  const long result = move(from, {static_cast<Address>(start), new_size}, flags, kind);
  if (result < 0) sys::unmap(bytes_at(start), new_size);
  return result;
}

}  // namespace

long remap(Range from, std::size_t new_size, int flags, Address target, Destination destination) {
  const ZoneLock locked;
  const bool is_fixed = (flags & MREMAP_FIXED) != 0;
  const Range to{target, new_size};
  if (is_fixed && zone().contains(target) && to.end() > zone().end()) return -ENOMEM;
  if (!zone().contains(from.start)) return move_by_kernel(from, to, flags);

  const Mapping kind = table().at(from.start).kind;
  if (!is_mapped(kind)) return -EFAULT;
  const bool may_stay = (flags & ~MREMAP_MAYMOVE) == 0 && destination == Destination::kAnywhere;
  if (may_stay && new_size <= from.size) {
    replace(Range::between(from.start + new_size, from.end()).overlap(zone()), Mapping::kHole);
    return static_cast<long>(from.start);
  }
  if (from.empty() && kind != Mapping::kKernel) return -EINVAL;
  if (!is_one_mapping({from.start, std::min(from.size, new_size)}, kind)) return -EFAULT;
  if (may_stay) {
    const long grown = grow_in_place(from, new_size, kind);
    if (grown != -ENOMEM || (flags & MREMAP_MAYMOVE) == 0) return grown;
  }
  return is_fixed ? move(from, to, flags, kind)
                  : move_anywhere(from, new_size, flags, kind, destination);
}

}  // namespace ebbtide::preload::anonymous
