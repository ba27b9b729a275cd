// Remembers the code that has been found to be the program's own, and so may use the threads'
// caches. malloc's fast path then needs one load to know. All of this is signal-safe.
#pragma once

#include <array>
#include <atomic>

#include "base/units.hpp"

namespace ebbtide::preload {

class KnownCallers {
 public:
  bool contains(const void* code) const {
    return units_[unit_of(code) % kUnits].load(std::memory_order_relaxed) == unit_of(code);
  }
  // This may push another out.
  void add(const void* code) {
    units_[unit_of(code) % kUnits].store(unit_of(code), std::memory_order_relaxed);
  }
  void clear() {
    for (std::atomic<Address>& unit : units_) {
      if (unit.load(std::memory_order_relaxed) != 0) unit.store(0, std::memory_order_relaxed);
    }
  }

 private:
  static constexpr std::size_t kUnits = 1 << 13;
  // No two libraries share a base page.
  static Address unit_of(const void* code) { return address_of(code) / (4 * kKiB); }

  std::array<std::atomic<Address>, kUnits> units_{};
};

inline constinit KnownCallers known_callers;

}  // namespace ebbtide::preload
