// The signal stack that the program has set for a thread. The kernel keeps ours instead, so that a
// fault writes to none of the program's memory, and this follows the kernel's rules in its place.
#pragma once

#include <csignal>

#include "base/units.hpp"

namespace ebbtide::preload {

// All-zero bytes mean that the thread has none. Changes need signals blocked.
class ProgramSignalStack {
 public:
  Range range() const { return range_; }
  bool is_in_use_at(Address stack_pointer) const;
  bool is(const stack_t& stack) const;
  void set(const stack_t& stack);

  // As sigaltstack() does, for a caller at that address. Returns 0 or the error.
  int change(const stack_t& stack, Address stack_pointer);
  stack_t describe(Address stack_pointer) const;
  // Returns what the handler's context shows, and what its return sets again.
  stack_t begin_handler();

 private:
  stack_t saved() const;

  Range range_;
  bool disarms_;
};

}  // namespace ebbtide::preload
