// What the program has mapped at each address of the arena.
#pragma once

#include <optional>
#include <span>

#include "platform/mapped_array.hpp"

namespace ebbtide::preload {

// A run of base pages that the program's calls have all treated alike.
struct Region {
  enum class Kind : std::uint8_t {
    kHeap,       // outside every reservation, and so malloc's
    kHole,       // unmapped
    kFile,       // a private file mapping, paged
    kAnonymous,  // a private anonymous mapping, paged
    kForeign,    // any other mapping, made by the kernel over wired pages
  };
  // It is recorded for the paged mappings only. Any but kReadWrite has wired the pages.
  enum class Protection : std::uint8_t { kReadWrite, kOther };

  Range range;
  Range reservation;  // the heap's block that it lies in; empty for kHeap
  Kind kind = Kind::kHole;
  Protection protection = Protection::kReadWrite;
  // For a file: how far away a second, read-only mapping of the same bytes lies.
  std::uintptr_t to_original = 0;

  bool is_hole() const { return kind == Kind::kHole; }
  bool is_read_write() const { return protection == Protection::kReadWrite; }
  Range original() const { return {range.start + to_original, range.size}; }
};

// The regions that lie in reservations, in address order, with equal neighbours merged.
// Not thread-safe, and uses no malloc.
class RegionTable {
 public:
  // The whole of the region that holds this address.
  std::optional<Region> at(Address address) const;
  // The first region that overlaps the range, cut down to it.
  std::optional<Region> first_in(Range range) const;

  // Visits each region in the range, cut down to it. `visit` may change the table.
  template <class Visit>
  void for_each_in(Range range, const Visit& visit) const {
    while (const std::optional<Region> part = first_in(range)) {
      visit(*part);
      range = Range::between(part->range.end(), range.end());
    }
  }

  // Both replace whatever was in the range. False, with nothing changed, for lack of memory.
  [[nodiscard]] bool set(const Region& region);
  [[nodiscard]] bool erase(Range range);

 private:
  std::size_t first_ending_after(Address address) const;
  void split_at(Address address);
  void insert(std::size_t index, const Region& region);
  void remove(std::size_t first, std::size_t count);
  void merge_with_next(std::size_t index);

  MappedArray<Region> regions_;
  std::size_t count_ = 0;
};

}  // namespace ebbtide::preload
