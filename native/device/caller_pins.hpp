// Counts each page's pins that callers still hold. Unlike stream pins, these cannot be waited for,
// so they decide whether a request can fit the budget at all. The device's lock guards the counts.
#pragma once

#include <algorithm>
#include <bit>
#include <cassert>
#include <span>

#include "platform/mapped_array.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

class CallerPins {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size) {
    assert(std::has_single_bit(page_size));
    space_ = space;
    page_shift_ = std::countr_zero(page_size);
    return counts_.grow(space.size / page_size);
  }

  // The number of pages that have such a pin.
  std::size_t pages() const { return pages_; }
  // What that number would be if the range were pinned too.
  std::size_t pages_with(Range range) { return pages_ + std::ranges::count(counts_of(range), 0U); }

  void add(std::span<const PinRequest> requests) {
    for (const PinRequest& request : requests) {
      for (std::uint32_t& count : counts_of(request.range)) pages_ += count++ == 0 ? 1 : 0;
    }
  }
  void remove(std::span<const PinRequest> requests) {
    for (const PinRequest& request : requests) {
      for (std::uint32_t& count : counts_of(request.range)) {
        assert(count != 0);
        pages_ -= --count == 0 ? 1 : 0;
      }
    }
  }

 private:
  std::span<std::uint32_t> counts_of(Range range) {
    if (range.empty()) return {};
    assert(space_.contains(range.start) && range.end() <= space_.end());
    return {&counts_[(range.start - space_.start) >> page_shift_],
            &counts_[(range.end() - 1 - space_.start) >> page_shift_] + 1};
  }

  Range space_;
  int page_shift_ = 0;
  MappedArray<std::uint32_t> counts_;
  std::size_t pages_ = 0;
};

}  // namespace ebbtide
