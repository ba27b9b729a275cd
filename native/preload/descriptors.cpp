#include "preload/descriptors.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "preload/process.hpp"
#include "preload/signals.hpp"

namespace ebbtide::preload {
namespace {

std::array<Descriptor*, 3> ours() {
  return {&process().ledger.file(), &process().residency.spill_file(),
          &process().budget_monitor.gauge()};
}

Descriptor* ours_at(int number) {
  if (!has_joined() || number < 0) return nullptr;
  for (Descriptor* descriptor : ours()) {
    if (descriptor->number() == number) return descriptor;
  }
  return nullptr;
}

// False, with errno set, if the number cannot be given up.
bool make_way(int source, int target) {
  if (ours_at(source) != nullptr) return true;  // the call will fail
  Descriptor* descriptor = ours_at(target);
  // The child of a vfork has its own descriptors but our memory, and is about to exec.
  if (descriptor == nullptr || is_vfork_child()) return true;
  const SignalsBlocked blocked;
  if (const long moved = descriptor->step_aside(); moved < 0) {
    errno = static_cast<int>(-moved);
    return false;
  }
  sys::call(SYS_close, target);
  return true;
}

}  // namespace

int shielded(int number) { return ours_at(number) == nullptr ? number : -1; }

HOOK(int, close, (int number)) { return NEXT(close)(shielded(number)); }

HOOK(int, close_range, (unsigned first, unsigned last, int flags)) {
  const auto close_all = [&](unsigned low, unsigned high) {
    return static_cast<int>(sys::gate(SYS_close_range, long{low}, long{high}, long{flags}));
  };
  if (!has_joined() || first > last) return close_all(first, last);
  std::array<int, 3> kept{};
  std::ranges::transform(ours(), kept.begin(), &Descriptor::number);
  std::ranges::sort(kept);
  for (const unsigned number : kept) {
    if (number < first || number > last || number == UINT32_MAX) continue;
    if (number > first && close_all(first, number - 1) != 0) return -1;
    first = number + 1;
  }
  return first <= last ? close_all(first, last) : 0;
}

HOOK(void, closefrom, (int first)) {
  int last_kept = first - 1;
  if (has_joined()) {
    for (const Descriptor* kept : ours()) last_kept = std::max(last_kept, kept->number());
  }
  // Before glibc 2.34, this hook stands in front of libbsd's, which RTLD_NEXT may not reach.
  if (IS_MISSING(closefrom)) last_kept = std::max(last_kept, getdtablesize());
  for (int number = first; number <= last_kept; ++number) hook_close(number);
  NEXT(closefrom)(last_kept + 1);
}

HOOK(int, dup2, (int source, int target)) {
  return make_way(source, target) ? NEXT(dup2)(shielded(source), target) : -1;
}

HOOK(int, dup3, (int source, int target, int flags)) {
  return make_way(source, target) ? NEXT(dup3)(shielded(source), target, flags) : -1;
}

}  // namespace ebbtide::preload
