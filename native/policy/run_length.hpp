// How many neighbouring subpages one miss reads.
//
// A miss that continues an earlier run reads more than that did, unless so many runs go on side by
// side that longer ones would not fit in memory. Any other miss reads the *first length*, which
// grows while most misses lie next to a recent run. All amounts are in subpages.
#pragma once

#include <algorithm>
#include <cstddef>

namespace ebbtide {

class RunLength {
 public:
  // `age` is how many were loaded since the earlier run. Zero means that it is too old to continue.
  static std::size_t growth(std::size_t age, std::size_t capacity) {
    for (const std::size_t factor : {4, 2, 1}) {
      if (2 * factor * age <= capacity) return factor;
    }
    return 0;
  }

  std::size_t first(std::size_t limit) const { return std::min(first_, limit); }
  // `limit` is the length that takes as long to transfer as the disk takes to begin.
  void record_miss(bool longer_would_have_served, std::size_t limit) {
    constexpr int kEvidence = 48;
    score_ += longer_would_have_served ? 2 : -1;
    if (score_ > -kEvidence && score_ < kEvidence) return;
    if (score_ < 0) {
      first_ = std::max<std::size_t>(first_ / 2, 1);
    } else if (2 * first_ <= limit) {
      first_ *= 2;
    }
    score_ = 0;
  }

 private:
  std::size_t first_ = 1;
  int score_ = 0;
};

}  // namespace ebbtide
