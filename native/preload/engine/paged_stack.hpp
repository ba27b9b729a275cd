// A coroutine may run on any anonymous mapping, and the engine must not be entered on a stack that
// it could evict. Only the fault handler, which has another stack, can give this one to the kernel.
// All of this is signal-safe, and takes no lock.
#pragma once

#include <csignal>

#include "preload/engine/arena.hpp"

namespace ebbtide::preload {

// Whether a thread with this stack pointer could soon touch a paged anonymous mapping.
bool is_paged_stack(Address pointer);
void report_paged_stack(Address pointer);
bool is_report_of_paged_stack(const siginfo_t& info);

// Call this before blocking faults.
inline void keep_own_stack() {
  const void* const frame = __builtin_frame_address(0);
  if (is_managed(frame)) [[unlikely]] {
    report_paged_stack(address_of(frame));
  }
}

struct StackKept {
  StackKept() { keep_own_stack(); }
};

}  // namespace ebbtide::preload
