// What lies at each address that was set aside for a file mapping.
#pragma once

#include <optional>
#include <span>

#include "platform/mapped_array.hpp"

namespace ebbtide::preload {

// A run of base pages that the program's calls have all treated alike.
struct Mapping {
  enum class Kind : std::uint8_t {
    kHole,    // unmapped
    kFile,    // a private file mapping, paged
    kZeros,   // a private anonymous mapping, paged
    kKernel,  // any other mapping, made by the kernel over wired pages
  };

  Range range;
  Range reservation;  // the heap's block that it lies in
  Kind kind = Kind::kHole;
  bool is_protected = false;  // paged, but not simply readable and writable
  // For a file: how far away a second, read-only mapping of the same bytes lies.
  std::uintptr_t to_original = 0;

  bool is_hole() const { return kind == Kind::kHole; }
  Range original() const { return {range.start + to_original, range.size}; }
};

// Mappings in address order, with equal neighbours merged. Not thread-safe, and uses no malloc.
class MappingTable {
 public:
  // The whole of the mapping that holds this address.
  std::optional<Mapping> at(Address address) const;
  // The first mapping that overlaps the range, cut down to it.
  std::optional<Mapping> first_in(Range range) const;

  // Visits each mapping in the range, cut down to it. `visit` may change the table.
  template <class Visit>
  void for_each_in(Range range, const Visit& visit) const {
    while (const std::optional<Mapping> part = first_in(range)) {
      visit(*part);
      range = Range::between(part->range.end(), range.end());
    }
  }

  // Both replace whatever was in the range. False, with nothing changed, for lack of memory.
  [[nodiscard]] bool set(const Mapping& mapping);
  [[nodiscard]] bool erase(Range range);

 private:
  std::size_t first_ending_after(Address address) const;
  void split_at(Address address);
  void insert(std::size_t index, const Mapping& mapping);
  void remove(std::size_t first, std::size_t count);
  void merge_with_next(std::size_t index);

  MappedArray<Mapping> mappings_;
  std::size_t count_ = 0;
};

}  // namespace ebbtide::preload
