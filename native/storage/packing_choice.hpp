// Decides by trial whether, and how, subpages are compressed into memory.
//
// Suppose that a subpage shrinks by a ratio r, the codec's round trip takes c, and the disk's takes
// d. The memory of one plain subpage saves d. As r compressed ones, it saves r (d - c).
#pragma once

#include "storage/subpage_batch.hpp"

namespace ebbtide {

struct PackingGoal {
  double disk_time;  // for one subpage
  std::size_t largest_entry;
  bool is_memory_scarce;  // if not, the fastest method that pays is the best
  bool is_forced;         // for tests: each method in turn, whether or not it pays
};

// Any thread may call, without a lock.
class PackingChoice {
 public:
  // Tries the methods on these items' plain bytes.
  Packing choose(const Codecs& codecs, SubpageBatch& batch,
                 std::span<const SubpageBatch::Item> samples, PackingGoal goal);
  // The time of one subpage's round trip through a codec.
  double codec_time(Encoding encoding) const;

 private:
  std::array<RunningMedian, kEncodings.size()> times_;
  std::atomic<std::size_t> choices_{0};
};

}  // namespace ebbtide
