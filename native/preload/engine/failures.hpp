// Tells the user why the engine has failed, and stops the job. All of this is signal-safe, and is
// for a process that has joined.
#pragma once

#include "base/status.hpp"
#include "platform/text.hpp"

namespace ebbtide::preload {

// These report one line with the cause and the remedy, and exit with kStoppedStatus. The launcher
// then ends the rest of the job.
[[noreturn]] void stop(Status status);
[[noreturn]] void stop(std::string_view reason);

inline void require(Status status) {
  if (!status.ok()) stop(status);
}
// Stops a child that was made without the fork handlers, and so has no row of its own.
void require_registered();

// Only the first few refusals are printed.
void report_refused_allocation(std::size_t size, std::int64_t promised, std::int64_t in_memory);

}  // namespace ebbtide::preload
