// Makes CPython's full collections rarer while the process pages. Each walks every container.
//
// CPython starts one when its old objects have grown by a quarter of the count that it took at the
// last. That count steers nothing else, and no Python code can read it. So it is multiplied here,
// and `gc.collect()`, the thresholds and the young generations stay as they are.
#pragma once

#include <cstdint>

namespace ebbtide::preload {

// One thread uses it. It takes no lock, and touches no paged memory.
class Collector {
 public:
  // Call it every so often. It does nothing unless the program is CPython 3.11 to 3.13, with a GIL.
  void update(bool may_postpone, std::int64_t live_bytes);

 private:
  std::int64_t* count_ = nullptr;
  std::int64_t real_count_ = 0;
  std::int64_t written_count_ = 0;
  std::int64_t live_bytes_then_ = 0;  // at the last full collection
};

}  // namespace ebbtide::preload
