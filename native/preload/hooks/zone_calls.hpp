// How the hooks of the mmap() family reach the zone of anonymous mappings. Nothing here uses malloc
// or starts a thread, except to make room for shared memory.
#pragma once

#include <optional>
#include <utility>

#include "platform/memory.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/memory/anonymous_mappings.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

template <class Result = int>
Result as_libc_result(long result) {
  return result < 0 ? fail<Result>(static_cast<int>(-result)) : (Result)result;
}

inline bool is_page_aligned(const void* start) { return address_of(start) % sys::page_size() == 0; }

// The base pages of a range that the program has named. No end wraps around.
inline Range requested_pages(const void* start, size_t size) {
  constexpr std::size_t kBeyondAnyMapping = SIZE_MAX / 4;
  return {address_of(start), round_up(std::min(size, kBeyondAnyMapping), sys::page_size())};
}

// With no length, or an address that is not aligned, the kernel changes nothing.
inline bool changes_zone(const void* start, size_t size) {
  return anonymous::is_in_zone(start) && is_page_aligned(start) && size != 0;
}

// mmap() on behalf of the code at `caller`. It gives an address or a negative errno, or nothing if
// the mapping is to lie elsewhere.
std::optional<long> map_in_zone(void* start, size_t size, MapRequest request, const void* caller);
// mremap() with valid arguments, from the zone or into it.
void* remap_with_zone(Range from, Range to, int flags);

// For a `call(start, size)` that fails at a hole, and that changes no paged memory. The kernel sees
// none of the zone's holes. It does see others: while a frame moves, and under `ulimit -v`.
template <class Call>
int call_unless_hole(const void* start, size_t size, const Call& call) {
  const int result = call(const_cast<void*>(start), size);
  if (!changes_zone(start, size) || (result != 0 && errno != ENOMEM)) return result;
  const Range range = requested_pages(start, size);
  if (!anonymous::is_all_mapped(range)) return fail(ENOMEM);
  for (Address at = range.start; result != 0 && at < range.end(); at += sys::page_size()) {
    call(bytes_at(at), sys::page_size());
  }
  return 0;
}

// Surrounds the call of the next mmap(). Another library's wrapper may make it by syscall(), and
// must not pass for the caller.
class PassingOn {
 public:
  PassingOn() = default;
  PassingOn(const PassingOn&) = delete;
  PassingOn& operator=(const PassingOn&) = delete;
  ~PassingOn() { is_active_ = was_active_; }
  static bool is_active() { return is_active_; }

 private:
  static inline thread_local constinit bool is_active_ = false;
  bool was_active_ = std::exchange(is_active_, true);
};

}  // namespace ebbtide::preload
