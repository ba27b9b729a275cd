// Measures this process's unpageable memory, and writes the result to its row in the ledger.
#pragma once

#include <atomic>

#include "base/status.hpp"
#include "platform/descriptor.hpp"

namespace ebbtide::preload {

// Any thread may measure, with signals blocked. It takes the residency lock.
class UsageMeter {
 public:
  Status open();
  void reset_in_child();

  // False once the main thread has ended, because the kernel then gives no figures.
  bool measure();
  // Rises and falls with the process's unpageable memory, even where the amount is not known.
  std::int64_t unpageable_level() const;
  Descriptor& file() { return file_; }

 private:
  std::int64_t growth_of_shared_memory(std::int64_t mapped_bytes);

  Descriptor file_;
  // gVisor's figure for a process is several times too high, and tells only of growth.
  bool is_coarse_ = false;
  // The unpageable memory that came with a fork, or the first figure if that is coarse.
  std::int64_t inherited_bytes_ = 0;
  // These two are from the last measurement.
  std::atomic<std::int64_t> mapped_bytes_{0};
  std::atomic<std::int64_t> machine_shared_bytes_{0};
};

}  // namespace ebbtide::preload
