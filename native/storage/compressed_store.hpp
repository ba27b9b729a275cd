// Compressed subpages, kept in memory.
//
// Entries of about one size lie back to back in slabs. When one is removed, the last of its size
// takes its place. So the store never fragments, and memory goes back to the system slab by slab.
//
// Signal-safe. The residency lock guards it.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "pages/page.hpp"

namespace ebbtide {

class CompressedStore {
 public:
  using Place = std::uint32_t;
  static constexpr std::size_t kMaxBytesOnTheWay = 4 * kMiB;
  struct Entry {
    std::uint32_t owner;
    Encoding encoding;
    std::span<const std::byte> bytes;
  };

  // Entries are smaller than `subpage_size`. The store takes no memory until it is used.
  [[nodiscard]] bool open(std::size_t subpage_size, std::size_t max_bytes);
  // The memory that the entries take, without the unused ends of the last slabs.
  std::size_t bytes() const { return bytes_; }
  std::size_t entries() const { return entries_; }
  // Keeping a larger entry would save too little.
  std::size_t largest_entry() const { return kSizes * unit_ - sizeof(Header); }

  // Whether it can take kMaxBytesOnTheWay more, whatever their sizes.
  bool has_room() const { return below_.size() - slabs_in_use_ >= spare_slabs(); }
  Place add(Entry entry);
  Entry at(Place place) const;
  // Returns the owner of the entry that has moved to this place, if one has.
  std::optional<std::uint32_t> remove(Place place);

 private:
  struct Header {
    std::uint32_t owner;
    std::uint16_t size;
    Encoding encoding;
  };
  // The slabs of one size are a stack, and only the top one is not full.
  struct Stack {
    std::uint32_t top;
    std::uint32_t used_units;  // of the top slab
    std::uint32_t slabs;
  };
  static constexpr std::size_t kUnitsPerSubpage = 64, kSizes = 48, kUnitsPerSlab = 512;

  std::uint32_t units_for(std::size_t size) const {
    return static_cast<std::uint32_t>((sizeof(Header) + size + unit_ - 1) / unit_);
  }
  Header header_at(Place place) const;
  std::size_t spare_slabs() const {
    return 2 * kMaxBytesOnTheWay / (kUnitsPerSlab * unit_) + kSizes;
  }
  std::uint32_t take_slab();
  void release_slab(std::uint32_t slab);

  std::size_t unit_ = 1;
  MappedArray<std::byte> memory_;
  MappedArray<std::uint32_t> below_;  // for each slab, the next in its stack or among the unused
  std::array<Stack, kSizes + 1> stacks_{};
  std::uint32_t slabs_ever_ = 0, slabs_in_use_ = 0;
  std::uint32_t unused_count_ = 0, first_unused_ = 0;
  // These keep their memory, since the store often shrinks and grows by a little.
  std::array<std::uint32_t, 8> warm_{};
  std::size_t warm_count_ = 0;
  std::size_t bytes_ = 0, entries_ = 0;
};

}  // namespace ebbtide
