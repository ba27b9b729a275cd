// What the machine can do, as far as only a probe can tell. The launcher probes once, and keeps the
// result in the ledger for every process of the job.
#pragma once

#include "platform/system.hpp"

namespace ebbtide {

// The ways to map subpages, best first.
enum class SubpageMethod : std::uint8_t { kUserfaultfd, kGuards, kMappings };

struct Capabilities {
  // Bytes of new memory that all processors together can touch in a microsecond.
  std::int64_t fill_rate = 1;
  // Whether a timer on processor time waits for the end of a system call, and so interrupts none.
  bool timers_never_interrupt_calls = false;
  // Whether a write after a fork copies 2 MiB, as in gVisor, rather than one base page.
  bool forks_copy_huge_pages = false;

  sys::Nanoseconds time_to_fill(std::int64_t bytes) const { return bytes / fill_rate * 1000; }
};

}  // namespace ebbtide
