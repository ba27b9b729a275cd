#include "preload/signals/program_stack.hpp"

#include <cerrno>

#include "preload/signals/frames.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kAutoDisarm = static_cast<int>(1U << 31);  // SS_AUTODISARM, which libc does not name

bool disables(const stack_t& stack) { return (stack.ss_flags & SS_DISABLE) != 0; }

}  // namespace

bool ProgramSignalStack::is_in_use_at(Address stack_pointer) const {
  return !disarms_ && range_.contains(stack_pointer - 1);
}

bool ProgramSignalStack::is(const stack_t& stack) const {
  const stack_t own = saved();
  return stack.ss_sp == own.ss_sp && stack.ss_size == own.ss_size && stack.ss_flags == own.ss_flags;
}

void ProgramSignalStack::set(const stack_t& stack) {
  range_ = disables(stack) ? Range{} : Range{address_of(stack.ss_sp), stack.ss_size};
  disarms_ = (stack.ss_flags & kAutoDisarm) != 0;
}

int ProgramSignalStack::change(const stack_t& stack, Address stack_pointer) {
  if (is_in_use_at(stack_pointer)) return EPERM;
  const int mode = stack.ss_flags & ~kAutoDisarm;
  if (mode != 0 && mode != SS_DISABLE && mode != SS_ONSTACK) return EINVAL;
  if (!disables(stack) && stack.ss_size < kSmallestSignalStack) return ENOMEM;
  set(stack);
  return 0;
}

stack_t ProgramSignalStack::describe(Address stack_pointer) const {
  stack_t stack = saved();
  if (is_in_use_at(stack_pointer)) stack.ss_flags |= SS_ONSTACK;
  return stack;
}

stack_t ProgramSignalStack::begin_handler() {
  const stack_t before = saved();
  if (disarms_) *this = {};
  return before;
}

stack_t ProgramSignalStack::saved() const {
  const int flags = (range_.empty() ? SS_DISABLE : 0) | (disarms_ ? kAutoDisarm : 0);
  return {bytes_at(range_.start), flags, range_.size};
}

}  // namespace ebbtide::preload
