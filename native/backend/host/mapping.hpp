// What the host's backends share in their calls to the kernel.
#pragma once

#include "backend/subpage_backend.hpp"
#include "platform/memory.hpp"

namespace ebbtide {

inline Status mapping(long result) { return status_of(result, Failure::kMapping); }

inline Status protect_range(Range range, Access access) {
  const int readable = access == Access::kWrite ? sys::kReadWrite : PROT_READ;
  return mapping(sys::protect(range, access == Access::kNone ? PROT_NONE : readable));
}

}  // namespace ebbtide
