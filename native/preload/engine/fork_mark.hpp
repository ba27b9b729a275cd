// Tells the process that joined the job from a copy made by clone() or _Fork(), which skip the fork
// handlers. Such a copy would page through its parent's row and slots, and overwrite them. A
// process id cannot tell, since the child of a vfork has its own and may use its parent's memory.
#pragma once

#include <cstdint>

#include "base/status.hpp"
#include "platform/process.hpp"

namespace ebbtide::preload {

// A page that the kernel passes on to no copy of this process. All of this is signal-safe.
class ForkMark {
 public:
  // Call this when the process joins, and again in the child of each fork().
  Status set();
  bool is_set() const {
    return (is_wiped_ || sys::is_mapped(address_of(word_))) && *word_ == kMark;
  }

 private:
  static constexpr std::uint64_t kMark = 0xebb7'1de5'f0c4'3a91;

  std::uint64_t* word_ = nullptr;
  bool is_wiped_ = false;  // a copy finds zeros there, rather than no mapping
};

}  // namespace ebbtide::preload
