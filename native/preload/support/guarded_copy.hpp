// Copies to or from an address that the program has named, as the kernel would: a page that is out
// comes back, and a bad address makes the copy fail instead of the process. All of this is
// signal-safe. Faults must not be blocked.
#pragma once

#include <ucontext.h>

#include <cstddef>
#include <optional>

#include "base/units.hpp"

namespace ebbtide::preload {

[[nodiscard]] bool guarded_copy(void* to, const void* from, std::size_t size);

template <class T>
std::optional<T> guarded_load(Address address) {
  T value;
  if (!guarded_copy(&value, bytes_at(address), sizeof value)) return std::nullopt;
  return value;
}

// For a fault that the engine has not served. If it is a guarded copy's, that then fails.
bool abandon_guarded_copy(ucontext_t& context);

}  // namespace ebbtide::preload
