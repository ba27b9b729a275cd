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
  Descriptor& file() { return file_; }

 private:
  std::int64_t growth_of_shared_memory(std::int64_t mapped_bytes);

  Descriptor file_;
  std::int64_t inherited_bytes_ = 0;  // the unpageable memory that came with a fork
  // These two are from the last measurement.
  std::atomic<std::int64_t> mapped_bytes_{0};
  std::atomic<std::int64_t> machine_shared_bytes_{0};
};

}  // namespace ebbtide::preload
