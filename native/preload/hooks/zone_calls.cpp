#include "preload/hooks/zone_calls.hpp"

#include "preload/hooks/exports.hpp"
#include "preload/memory/anonymous_choice.hpp"
#include "preload/memory/anonymous_mappings.hpp"
#include "preload/process/growth.hpp"
#include "preload/process/join.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

using anonymous::is_in_zone;

// A child that was made without the fork handlers must leave the engine alone.
bool may_use_engine() {
  return (has_joined() || (!is_vfork_child() && join())) && engine().fork_mark.is_set();
}

}  // namespace

std::optional<long> map_in_zone(void* start, size_t size, MapRequest request, const void* caller) {
  const Range wanted =
      requested_pages(bytes_at(round_down(address_of(start), sys::page_size())), size);
  const bool is_fixed = (request.flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != 0;
  if (is_fixed && !changes_zone(start, size)) return std::nullopt;
  if (!PassingOn::is_active() && anonymous::can_be_paged(request, caller)) {
    if (is_fixed) return anonymous::map_fixed(wanted, request, true);
    if (!anonymous::belongs_in_zone(wanted, request.flags) || !may_use_engine()) {
      return std::nullopt;
    }
    const std::optional<Address> placed =
        anonymous::map(wanted.start, wanted.size, request.protection);
    if (placed) anonymous::note_placed(wanted.start, *placed);
    return placed;
  }
  if (!changes_zone(start, size)) return std::nullopt;
  if (!is_fixed) request.flags |= MAP_FIXED_NOREPLACE;
  const long result = with_claim(prepare_for_mapping(size, request.protection, request.flags,
                                                     request.descriptor, request.offset),
                                 [&] { return anonymous::map_fixed(wanted, request, false); });
  return is_fixed || result >= 0 ? std::optional(result) : std::nullopt;
}

// Between the zone and the rest of the arena, a mapping goes by way of the kernel's own addresses.
void* remap_with_zone(Range from, Range to, int flags) {
  const auto is_elsewhere_in_arena = [](Range range) {
    return is_managed(bytes_at(range.start)) && !is_in_zone(bytes_at(range.start));
  };
  if (!is_elsewhere_in_arena(from) && !is_elsewhere_in_arena(to)) {
    return as_libc_result<void*>(anonymous::remap(from, to.size, flags, to.start));
  }
  const int first_flags = flags & ~MREMAP_FIXED;
  void* const between =
      is_elsewhere_in_arena(from)
          ? regions().move(from, to.size, first_flags, 0)
          : as_libc_result<void*>(anonymous::remap(from, to.size, first_flags, 0,
                                                   anonymous::Destination::kOutsideArena));
  if (between == MAP_FAILED) return MAP_FAILED;
  constexpr int kMoveTo = MREMAP_MAYMOVE | MREMAP_FIXED;
  void* const moved = hook_mremap(between, to.size, to.size, kMoveTo, bytes_at(to.start));
  if (moved == MAP_FAILED) {
    const sys::KeepErrno keep;
    hook_mremap(between, to.size, from.size, kMoveTo, bytes_at(from.start));
  }
  return moved;
}

}  // namespace ebbtide::preload
