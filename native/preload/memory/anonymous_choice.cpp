#include "preload/memory/anonymous_choice.hpp"

#include <utility>

#include "ledger/protocol.hpp"
#include "platform/memory.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/support/job.hpp"
#include "preload/support/unpaged_callers.hpp"

namespace ebbtide::preload::anonymous {
namespace {

// A thread that gives back a mapping which missed its hint, and at once tries another hint, will
// take no other address.
struct Hints {
  Address missed;  // the thread's latest mapping, if that missed its hint
  bool was_given_back;
  bool are_binding;
};
thread_local constinit Hints hints{};

constinit std::atomic<bool> has_stopped{false};

// mimalloc and V8 scatter their reservations over these addresses, and take whichever they get. Any
// other hint may matter, as to a program that needs short pointers or code near its libraries.
bool is_scattering_hint(Address hint, int flags) {
  return (flags & MAP_NORESERVE) != 0 && Range::between(1 * kTiB, 64 * kTiB).contains(hint);
}

}  // namespace

bool can_be_paged(const MapRequest& request, const void* caller) {
  constexpr int kHarmless =
      MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK | MAP_FIXED | MAP_FIXED_NOREPLACE;
  return !has_stopped && (request.flags & ~kHarmless) == (MAP_PRIVATE | MAP_ANONYMOUS) &&
         (request.protection & ~sys::kReadWrite) == 0 && request.offset == 0 &&
         (pages_all_memory() ? !is_unpaged_caller(caller)
                             : has_job() && is_tensor_allocator(caller));
}

void stop_paging_new_mappings() { has_stopped = true; }

bool belongs_in_zone(Range wanted, int flags) {
  if (wanted.empty() || (flags & (MAP_FIXED | MAP_FIXED_NOREPLACE)) != 0) return false;
  const bool was_given_back = std::exchange(hints.was_given_back, false);
  if (is_in_zone(bytes_at(wanted.start))) return true;
  if (wanted.size < kSmallestManaged) return false;
  if (wanted.start == 0 || is_managed(bytes_at(wanted.start))) return true;
  hints.are_binding = hints.are_binding || was_given_back;
  return !hints.are_binding && is_scattering_hint(wanted.start, flags);
}

void note_placed(Address hint, Address start) {
  hints.missed = hint != 0 && !is_managed(bytes_at(hint)) ? start : 0;
}

void note_unmapped(Address start) {
  hints.was_given_back = std::exchange(hints.missed, 0) == start;
}

}  // namespace ebbtide::preload::anonymous
