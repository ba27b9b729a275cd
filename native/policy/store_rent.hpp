// Says when the idle contents of the compressed store have cost more than writing them out would.
//
// Their memory could have kept other contents in reach, and so have saved its share of the job's
// stalls. That share is their *rent*. Waiting until it equals a round trip to the disk costs at
// most twice the best choice, however soon or late they are wanted.
#pragma once

#include <cstddef>

#include "platform/system.hpp"

namespace ebbtide {

class StoreRent {
 public:
  struct Prices {
    sys::Nanoseconds stalled;   // the job's total so far
    std::size_t evicted_bytes;  // all that is out of memory, at its full size
    double ratio;               // the store's
    double disk_nanoseconds_per_byte;
  };

  bool is_due(Prices prices) const {
    const double round_trip = 2 * prices.ratio * prices.disk_nanoseconds_per_byte;
    return round_trip != 0 && static_cast<double>(prices.stalled - paid_until_) >=
                                  round_trip * static_cast<double>(prices.evicted_bytes);
  }
  void start_anew(sys::Nanoseconds stalled) { paid_until_ = stalled; }

 private:
  sys::Nanoseconds paid_until_ = 0;
};

}  // namespace ebbtide
