#include "preload/process/descriptors.hpp"

#include <algorithm>

#include "platform/files.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

std::array<Descriptor*, 4> ours() {
  return {&engine().ledger.file(), &engine().residency.spill_file(), &budget_monitor().usage_file(),
          &engine().backend.subpages().descriptor()};
}

Descriptor* ours_at(int number) {
  if (!has_joined() || number < 0) return nullptr;
  for (Descriptor* descriptor : ours()) {
    if (descriptor->number() == number) return descriptor;
  }
  return nullptr;
}

}  // namespace

std::array<int, 4> own_descriptors() {
  std::array numbers{-1, -1, -1, -1};
  if (has_joined()) std::ranges::transform(ours(), numbers.begin(), &Descriptor::number);
  std::ranges::sort(numbers);
  return numbers;
}

int unless_ours(int number) { return ours_at(number) == nullptr ? number : -1; }

bool vacate_descriptor(int source, int target) {
  if (ours_at(source) != nullptr) return true;  // the call will fail
  Descriptor* descriptor = ours_at(target);
  // The child of a vfork has its own descriptors but our memory, and is about to exec.
  if (descriptor == nullptr || is_vfork_child()) return true;
  const SignalsBlocked blocked;
  if (const long moved = descriptor->move_to_new_number(); moved < 0) {
    errno = static_cast<int>(-moved);
    return false;
  }
  sys::close(target);
  return true;
}

}  // namespace ebbtide::preload
