#include "preload/python/collector.hpp"

#include <atomic>

#include "preload/python/layouts.hpp"
#include "preload/python/stack.hpp"

#pragma GCC visibility push(default)
// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" [[gnu::weak]] std::int64_t* PyInterpreterState_Main();
#pragma GCC visibility pop

namespace ebbtide::preload {
namespace {

// The collector's state lies within the interpreter's, which is static. Its place varies, but it is
// marked by `generation0`, which points at the first of the three generations just before it.
std::int64_t* find_count() {
  constexpr std::size_t kWordsToSearch = 2048, kGenerationsWords = 9, kWordsToCount = 16;
  const PythonLayout* layout = running_layout();
  if (layout == nullptr || layout->minor_version > 13 || layout->object_head != 16) return nullptr;
  std::int64_t* const words = PyInterpreterState_Main();
  if (words == nullptr) return nullptr;
  for (std::size_t at = kGenerationsWords; at < kWordsToSearch; ++at) {
    if (static_cast<Address>(words[at]) == address_of(&words[at - kGenerationsWords])) {
      return &words[at + kWordsToCount];
    }
  }
  return nullptr;
}

}  // namespace

// Garbage in cycles may hold large blocks, so a collection is also due when memory has grown as
// much as the objects may.
void Collector::update(bool may_postpone, std::int64_t live_bytes) {
  constexpr std::int64_t kMaxGrowth = 4;
  if (count_ == nullptr && may_postpone) count_ = find_count();
  if (count_ == nullptr) return;
  const std::atomic_ref count(*count_);
  std::int64_t seen = count.load();
  if (seen != written_count_) {
    real_count_ = written_count_ = seen;
    live_bytes_then_ = live_bytes;
  }
  const bool postpones = may_postpone && live_bytes < kMaxGrowth * live_bytes_then_;
  const std::int64_t wanted = postpones ? 4 * (kMaxGrowth - 1) * real_count_ : real_count_;
  if (wanted != seen && count.compare_exchange_strong(seen, wanted)) written_count_ = wanted;
}

}  // namespace ebbtide::preload
