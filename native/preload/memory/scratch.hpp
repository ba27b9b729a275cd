// Memory that is never paged, for a copy that the kernel gets in place of a small buffer. A call
// that blocks on a copy holds no frame. All of this is signal-safe and takes no lock.
#pragma once

#include <pthread.h>

#include <cstddef>

#include "base/units.hpp"

namespace ebbtide::preload {

// It takes nothing until it is used. A cancellation or a jump out of its scope gives it back too.
class Scratch {
 public:
  static constexpr std::size_t kSize = 64 * kKiB;

  Scratch() {}  // NOLINT(modernize-use-equals-default): the union would delete it
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Starts on a base page. Null if the kernel refuses the memory.
  std::byte* data();

 private:
  static void give_back(void* bytes);

  std::byte* bytes_ = nullptr;
  union {  // left uninitialised: this is on the path of hooked calls
    _pthread_cleanup_buffer cleanup_;
  };
};

}  // namespace ebbtide::preload
