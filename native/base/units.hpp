// Addresses, byte counts and their rounding.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ebbtide {

using Address = std::uintptr_t;

inline constexpr std::size_t kKiB = 1024;
inline constexpr std::size_t kMiB = 1024 * kKiB;
inline constexpr std::size_t kGiB = 1024 * kMiB;
inline constexpr std::size_t kTiB = 1024 * kGiB;

// `unit` is a power of two. The caller rules out overflow.
constexpr std::size_t round_down(std::size_t value, std::size_t unit) {
  return value & ~(unit - 1);
}
constexpr std::size_t round_up(std::size_t value, std::size_t unit) {
  return round_down(value + unit - 1, unit);
}

// The half-open range [start, start + size).
struct Range {
  Address start = 0;
  std::size_t size = 0;

  constexpr Address end() const { return start + size; }
  constexpr bool contains(Address address) const { return address - start < size; }
  constexpr bool empty() const { return size == 0; }

  // The whole units that lie inside the range.
  constexpr Range inner(std::size_t unit) const {
    return between(round_up(start, unit), round_down(end(), unit));
  }
  constexpr Range overlap(Range other) const {
    return between(start > other.start ? start : other.start,
                   end() < other.end() ? end() : other.end());
  }
  static constexpr Range between(Address low, Address high) {
    return {low, high > low ? high - low : 0};
  }
};

inline Address address_of(const volatile void* pointer) {
  return reinterpret_cast<Address>(pointer);
}
inline std::byte* bytes_at(Address address) { return reinterpret_cast<std::byte*>(address); }

}  // namespace ebbtide
