// Private writable file mappings, whose written pages would otherwise be unpageable.
//
// Such a mapping is placed in the arena read-only. Reading it costs only page cache; the first
// write to a page copies it into a frame, and from then on it is paged like any other.
#pragma once

#include <sys/types.h>

#include <optional>
#include <span>

#include "base/mapped_array.hpp"
#include "base/sync.hpp"

namespace ebbtide::guest {

class FileMappings {
 public:
  // Null if the mapping is better left to the kernel.
  void* adopt(std::size_t size, int descriptor, off_t offset);
  void unmap(Range range);
  // mremap() for a mapping that cannot stay: it becomes the kernel's, and is no longer paged.
  // Null unless the range is all that is left of a mapping, from its start, and none is wired.
  std::optional<void*> move_out(Range range, std::size_t new_size, int flags, void* target);
  // Where the file's own bytes for this address can be read, if it lies in a mapping.
  std::optional<Address> original(Address address);

  Mutex& lock() { return lock_; }

 private:
  // What is still mapped of one adoption; a hole in the middle makes two.
  struct Piece {
    Range range;
    Range whole;
    Address original;  // a second, read-only mapping of `whole`
  };

  std::span<Piece> pieces() { return {pieces_.data(), count_}; }
  std::size_t pieces_of(Range whole);
  bool add(const Piece& piece);

  Mutex lock_;
  MappedArray<Piece> pieces_;
  std::size_t count_ = 0;
};

}  // namespace ebbtide::guest
