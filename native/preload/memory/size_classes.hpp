// The sizes of the slots that small blocks are rounded up to.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "base/units.hpp"

namespace ebbtide::preload {

using SizeClass = std::uint8_t;

inline constexpr std::size_t kSlabSize = 64 * kKiB;
inline constexpr std::size_t kLargestSmall = 4 * kKiB;
inline constexpr std::size_t kSlotAlignment = alignof(std::max_align_t);

// Each size is about a sixteenth above the last, and then as large as the same number of slots in a
// slab allows. Every power of two is among them, so that every alignment has a class.
constexpr std::size_t slot_size_after(std::size_t size) {
  const std::size_t unit = size < kKiB ? kSlotAlignment : 4 * kSlotAlignment;
  const std::size_t wanted = std::max(round_down(size + size / 16, unit), size + unit);
  return std::min(round_down(kSlabSize / (kSlabSize / wanted), unit), std::bit_ceil(size + 1));
}

inline constexpr std::size_t kSizeClasses = [] {
  std::size_t count = 1;
  for (std::size_t size = kSlotAlignment; size < kLargestSmall; size = slot_size_after(size)) {
    ++count;
  }
  return count;
}();

inline constexpr auto kSlotSizes = [] {
  std::array<std::uint16_t, kSizeClasses> sizes{kSlotAlignment};
  for (std::size_t at = 1; at < kSizeClasses; ++at) sizes[at] = slot_size_after(sizes[at - 1]);
  return sizes;
}();

inline constexpr auto kClassBySize = [] {
  std::array<SizeClass, kLargestSmall / kSlotAlignment + 1> classes{};
  for (std::size_t at = 0; at < classes.size(); ++at) {
    classes[at] = std::ranges::lower_bound(kSlotSizes, at * kSlotAlignment) - kSlotSizes.begin();
  }
  return classes;
}();

// Neither the size nor the alignment, a power of two, may exceed kLargestSmall.
constexpr SizeClass size_class_of(std::size_t size, std::size_t alignment = 1) {
  SizeClass found = kClassBySize[(size + kSlotAlignment - 1) / kSlotAlignment];
  while (alignment > kSlotAlignment && (kSlotSizes[found] & (alignment - 1)) != 0) ++found;
  return found;
}

}  // namespace ebbtide::preload
