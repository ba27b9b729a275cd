// Host memory for copies, kept for reuse: mapping or page-locking it costs far more than using it.
//
// Invariant: it holds no more than twice the most that has been in use since the last trim().
//
// Every call is thread-safe. No other lock is taken under this one.
#pragma once

#include <map>

#include "backend/driver.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

class StagingPool {
 public:
  explicit StagingPool(Driver& driver) : driver_(driver) {}
  StagingPool(const StagingPool&) = delete;
  StagingPool& operator=(const StagingPool&) = delete;
  ~StagingPool() { trim(); }

  // The block is page-aligned and may be larger than `size`. Its contents are undefined.
  Status allocate(std::size_t size, Range& block);
  void free(Range block);
  // Gives the idle blocks back to the driver, and returns their bytes.
  std::size_t trim();
  // Trims, and keeps no block from then on.
  void close();

 private:
  // This needs the lock, and releases it while it calls the driver.
  std::size_t shrink_idle_to(std::size_t bytes);

  Driver& driver_;
  Mutex lock_;
  std::multimap<std::size_t, Address> idle_;  // by size
  std::size_t idle_bytes_ = 0;
  std::size_t used_bytes_ = 0;
  std::size_t peak_used_bytes_ = 0;
  bool closed_ = false;
};

}  // namespace ebbtide
