// The calls that close or replace descriptors. To the program, the engine's are not there: closing
// one fails, closing a range skips them, and one whose number the program wants moves aside.
#include "preload/process/descriptors.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "preload/hooks/call_numbers.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/support/dispatch.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

HOOK(int, close, (int number)) { return UNTRAPPED(close)(unless_ours(number)); }

HOOK(int, close_range, (unsigned first, unsigned last, int flags)) {
  const auto close_all = [&](unsigned low, unsigned high) {
    return static_cast<int>(sys::gate(kCloseRange, long{low}, long{high}, long{flags}));
  };
  if (first > last) return close_all(first, last);
  for (const unsigned number : own_descriptors()) {
    if (number < first || number > last || number == UINT32_MAX) continue;
    if (number > first && close_all(first, number - 1) != 0) return -1;
    first = number + 1;
  }
  return first <= last ? close_all(first, last) : 0;
}

HOOK(void, closefrom, (int first)) {
  int last_kept = std::max(first - 1, own_descriptors().back());
  // Before glibc 2.34, this hook stands in front of libbsd's, which RTLD_NEXT may not reach.
  if (IS_MISSING(closefrom)) last_kept = std::max(last_kept, getdtablesize());
  for (int number = first; number <= last_kept; ++number) hook_close(number);
  NEXT(closefrom)(last_kept + 1);
}

HOOK(int, dup2, (int source, int target)) {
  return vacate_descriptor(source, target) ? NEXT(dup2)(unless_ours(source), target) : -1;
}

HOOK(int, dup3, (int source, int target, int flags)) {
  return vacate_descriptor(source, target) ? NEXT(dup3)(unless_ours(source), target, flags) : -1;
}

}  // namespace ebbtide::preload
