// The engine's only way to the kernel. It bypasses the libc functions that the preload replaces,
// reports failure as a negative errno and leaves `errno` alone. All of it is signal-safe.
#pragma once

#include <cerrno>
#include <cstdint>
#include <type_traits>

#include "base/units.hpp"

namespace ebbtide::sys {

// libc's syscall(). The preload points this past its own hook, and tests use it to inject faults.
using Gate = long (*)(long, ...);
extern Gate gate;

template <class T>
long word(T value) {
  if constexpr (std::is_pointer_v<T> || std::is_null_pointer_v<T>) {
    return reinterpret_cast<long>(value);
  } else {
    return static_cast<long>(value);
  }
}

class KeepErrno {
 public:
  KeepErrno() = default;
  KeepErrno(const KeepErrno&) = delete;
  KeepErrno& operator=(const KeepErrno&) = delete;
  ~KeepErrno() { errno = saved_; }

 private:
  int saved_ = errno;
};

template <class... Arguments>
long call(long number, Arguments... arguments) {
  const KeepErrno keep;
  const long result = gate(number, word(arguments)...);
  return result == -1 ? -errno : result;
}

using Nanoseconds = std::int64_t;
inline constexpr Nanoseconds kMillisecond = 1'000'000;
inline constexpr Nanoseconds kSecond = 1000 * kMillisecond;
inline constexpr Nanoseconds kForever = -1;

// Monotonic, and comparable between processes.
Nanoseconds now();
// The processor time that the calling thread has had.
Nanoseconds thread_time();
void sleep(Nanoseconds duration);

long process_id();
long parent_process_id();
long thread_id();

}  // namespace ebbtide::sys
