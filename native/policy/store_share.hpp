// How much of the memory the compressed store may take. The share grows while the store saves more
// time than its memory would save uncompressed, and shrinks otherwise.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ebbtide {

struct StoreUse {
  // Whether a better ratio is worth a slower codec.
  bool is_scarce() const { return stored_bytes > memory_bytes / 8 * 5; }

  std::size_t memory_bytes;  // that the store and the subpages may take together
  std::size_t stored_bytes;
  std::size_t evicted_bytes;  // all that is out of memory, at its full size
};

class StoreShare {
 public:
  std::size_t limit(std::size_t memory_bytes) const { return memory_bytes / kWhole * share_; }

  // `saved_time` is negative if the contents would still have been in memory without the store.
  void record_hit(std::size_t bytes, double saved_time, StoreUse use) {
    record(bytes, saved_time, use);
  }
  // The store's memory would have held a part of all that is evicted.
  void record_disk_read(std::size_t bytes, double time, StoreUse use) {
    const std::size_t all = std::max({use.evicted_bytes, use.stored_bytes, std::size_t{1}});
    record(bytes, -time * static_cast<double>(use.stored_bytes) / static_cast<double>(all), use);
  }

 private:
  static constexpr std::size_t kWhole = 16, kFirst = 8, kLargest = 13;

  void record(std::size_t bytes, double saved_time, StoreUse use) {
    balance_ += saved_time;
    loaded_bytes_ += bytes;
    if (loaded_bytes_ < use.memory_bytes / 4) return;
    loaded_bytes_ = 0;
    const bool is_full = use.stored_bytes >= limit(use.memory_bytes) / 8 * 7;
    const bool is_unused = use.stored_bytes < use.memory_bytes / kWhole / 2;
    if (is_unused ? share_ < kFirst : balance_ > 0 && is_full && share_ < kLargest) {
      ++share_;
    } else if (!is_unused && balance_ < 0 && share_ != 0) {
      --share_;
    }
    balance_ *= 7.0 / 8;
  }

  std::size_t share_ = kFirst;
  double balance_ = 0;
  std::size_t loaded_bytes_ = 0;
};

}  // namespace ebbtide
