// The small arguments of one system call: paths, structures and arrays.
//
// The kernel gets a copy of each that is managed, and afterwards the bytes that it has changed are
// copied back. So a size need only be an upper bound, and the direction need not be known. What is
// too large, or cannot all be read, is pinned instead. All of this is signal-safe.
#pragma once

#include <array>

#include "preload/engine/arena.hpp"
#include "preload/memory/pins.hpp"
#include "preload/memory/scratch.hpp"

namespace ebbtide::preload {

// Holds up to six arguments. Those outside the arena cost one comparison.
class Staging {
 public:
  // These return what the kernel is to get.
  template <class T>
  T* add(T* start, std::size_t size = sizeof(T)) {
    return is_managed(start) ? reinterpret_cast<T*>(copy(address_of(start), size)) : start;
  }
  const char* add_path(const char* path);

  // For memory whose address matters, or whose extent is only a guess.
  void pin(const void* start, std::size_t size);

  // Call this after the call. False if the program may not write where the kernel has.
  [[nodiscard]] bool copy_back() const;

 private:
  // A copy is followed by a second one, which stays as it was.
  struct Copy {
    Address original;
    std::byte* bytes;
    std::size_t size;
  };

  Address copy(Address start, std::size_t size);
  std::byte* reserve(std::size_t size);

  Scratch scratch_;
  Pins pins_;
  std::array<Copy, 6> copies_;
  std::size_t count_ = 0;
  std::size_t used_ = 0;
};

}  // namespace ebbtide::preload
