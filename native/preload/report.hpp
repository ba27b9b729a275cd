// What the guest tells the user. All of it is signal-safe.
#pragma once

#include <atomic>

#include "base/status.hpp"
#include "platform/text.hpp"

namespace ebbtide::preload {

// One line with the cause and the remedy, then exit status 74. The launcher ends the whole job.
[[noreturn]] void stop(Status status);
[[noreturn]] void stop(Text& line);

inline void require(Status status) {
  if (!status.ok()) stop(status);
}
// Stops a child that was made without the fork handlers, and so has no accounts of its own.
void require_registered();

void report_refused_allocation(std::size_t size, std::int64_t promised, std::int64_t in_memory);
void report_unmanaged_process(Status status);
[[noreturn]] void abort_on_bad_pointer(const char* call);

// Prints `words` unless `said` shows that it was printed before.
void say_once(std::atomic<bool>& said, std::string_view words);

}  // namespace ebbtide::preload
