// What a signal's handler does to a system call that waits. All of it is signal-safe.
#pragma once

#include <cstdint>

namespace ebbtide::sys {

enum class Wait : std::uint8_t {
  kNone,         // The call never fails with EINTR, or is not known here.
  kRestartable,  // It does unless the handler has SA_RESTART.
  kSleep,        // It does for any handler.
};

// It takes the call's number and its first two arguments.
Wait kind_of_wait(long number, long first, long second);
bool is_ended_by(Wait wait, unsigned long handler_flags);

}  // namespace ebbtide::sys
