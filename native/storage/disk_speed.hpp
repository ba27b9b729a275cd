// The disk's recent time for each byte, as this process's large transfers show it.
#pragma once

#include <atomic>

#include "platform/system.hpp"

namespace ebbtide {

// Any thread may call, without a lock. A race loses one sample.
class DiskSpeed {
 public:
  // Returns how many transfers are under way, which the caller passes to end_transfer().
  int begin_transfer() { return ++under_way_; }

  // Transfers that overlap share the disk, so each counts for its part of the time. This is a mean,
  // because a throttled disk is quick for most transfers and very slow for a few.
  void end_transfer(int under_way_at_start, std::size_t bytes, sys::Nanoseconds duration) {
    constexpr double kKept = 63.0 / 64;
    const double overlap = (under_way_at_start + under_way_--) / 2.0;
    if (bytes < kSmallestCounted) return;
    time_ = kKept * time_ + static_cast<double>(duration) / overlap;
    bytes_ = kKept * bytes_ + static_cast<double>(bytes);
  }

  // Zero until there has been a large transfer.
  double nanoseconds_per_byte() const { return bytes_ == 0 ? 0 : time_ / bytes_; }

 private:
  // A smaller transfer shows the disk's latency, and not its rate.
  static constexpr std::size_t kSmallestCounted = 128 * kKiB;

  std::atomic<int> under_way_{0};
  std::atomic<double> time_{0};
  std::atomic<double> bytes_{0};
};

}  // namespace ebbtide
