// Lines for the user, on standard error. All of this is signal-safe.
#pragma once

#include <atomic>
#include <string_view>

#include "platform/text.hpp"

namespace ebbtide::preload {

inline constexpr std::string_view kMessagePrefix = "ebbtide: ";

// Prints `words` unless `said` shows that they were printed before.
inline void say_once(std::atomic<bool>& said, std::string_view words) {
  if (said.exchange(true)) return;
  Text line;
  (line << kMessagePrefix << words).print_line();
}

}  // namespace ebbtide::preload
