// What the host's backends share in their calls to the kernel.
#pragma once

#include "backend/subpage_backend.hpp"
#include "platform/memory.hpp"

namespace ebbtide {

inline Status mapping(long result) { return status_of(result, Failure::kMapping); }

inline int protection_for(Access access) {
  if (access == Access::kNone) return PROT_NONE;
  return access == Access::kWrite ? sys::kReadWrite : PROT_READ;
}

inline Status protect_range(Range range, Access access) {
  return mapping(sys::protect(range, protection_for(access)));
}

}  // namespace ebbtide
