// Notices a split page that takes many misses in a short time. Its use is dense, even if its misses
// form no run, as those of a matrix product do not.
#pragma once

#include <cstdint>

namespace ebbtide {

// One for each split page. All zero bytes is a page with no miss.
class MissBurst {
 public:
  // `misses` counts those of all split pages, and `touches` those of whole pages.
  void record_miss(std::uint32_t misses, std::uint32_t touches) {
    // A burst may go on beside a few others, but not beside misses all over the memory.
    constexpr std::uint32_t kMaxMisses = 8 * kDense, kMaxTouches = kDense / 2;
    if (misses - first_miss_ > kMaxMisses || touches - first_touch_ > kMaxTouches) {
      first_miss_ = misses;
      first_touch_ = touches;
      count_ = 0;
    }
    ++count_;
  }
  bool is_dense() const { return count_ >= kDense; }

 private:
  // This many misses take about as long as moving the whole page.
  static constexpr std::uint32_t kDense = 48;

  std::uint32_t first_miss_ = 0;
  std::uint32_t first_touch_ = 0;
  std::uint32_t count_ = 0;
};

}  // namespace ebbtide
