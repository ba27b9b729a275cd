// The disk's recent time for each call and for each byte, as this process's transfers show them.
#pragma once

#include <algorithm>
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
    const double time = static_cast<double>(duration) / overlap;
    const auto size = static_cast<double>(bytes);
    if (bytes >= kSmallestForRate) {
      time_ = kKept * time_ + time;
      bytes_ = kKept * bytes_ + size;
    } else if (bytes != 0 && bytes <= kLargestForLatency) {
      constexpr double kWeight = 1.0 / 512;
      latency_ = (1 - kWeight) * latency() +
                 kWeight * std::max(time - size * nanoseconds_per_byte(), time / 4);
    }
  }

  // Zero until there has been a large transfer.
  double nanoseconds_per_byte() const { return bytes_ == 0 ? 0 : time_ / bytes_; }
  // Until there has been a small transfer, it is a guess that fits most disks.
  double latency() const {
    return latency_ == 0 ? kLargestForLatency * nanoseconds_per_byte() : latency_.load();
  }
  double time_for(std::size_t bytes) const {
    return latency() + static_cast<double>(bytes) * nanoseconds_per_byte();
  }

 private:
  static constexpr std::size_t kSmallestForRate = 128 * kKiB, kLargestForLatency = 64 * kKiB;

  std::atomic<int> under_way_{0};
  std::atomic<double> time_{0};
  std::atomic<double> bytes_{0};
  std::atomic<double> latency_{0};
};

}  // namespace ebbtide
