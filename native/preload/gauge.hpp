// Measures this process's unpageable memory, and writes it to its row in the ledger.
#pragma once

#include <optional>

#include "base/status.hpp"
#include "platform/descriptor.hpp"

namespace ebbtide::preload {

struct Process;

// Any thread may measure, with signals blocked. It takes the residency lock.
class Gauge {
 public:
  explicit Gauge(Process& process) : process_(process) {}
  Status open();
  void reset_in_child();

  // False once the main thread has ended, which empties the kernel's figures.
  bool measure();
  Descriptor& file() { return file_; }

 private:
  struct Reading {
    std::int64_t anonymous_bytes;
    std::int64_t mapped_bytes;  // of files and of shared memory
  };

  std::optional<Reading> read();
  std::int64_t growth_of_shared_memory(std::int64_t mapped_bytes);

  Process& process_;
  Descriptor file_;  // /proc/self/statm
  std::int64_t inherited_bytes_ = 0;
  std::atomic<std::int64_t> mapped_bytes_{0};
  std::atomic<std::int64_t> machine_shared_bytes_{0};
};

}  // namespace ebbtide::preload
