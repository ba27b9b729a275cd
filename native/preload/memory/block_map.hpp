// Tells from a pointer alone which slab it lies in, or which medium block it starts. So free()
// needs no lock to find a block's size, and does not touch the block, which may be paged out.
//
// There is an entry for each 4 KiB of addresses. A slab covers whole entries. A medium block is
// longer than one, so no two start in the same. Only the owner of that memory writes an entry: it
// sets it after getting the memory, and clears it before giving that back. All of this is
// signal-safe.
#pragma once

#include <array>
#include <atomic>

#include "preload/memory/size_classes.hpp"

namespace ebbtide::preload {

struct Slab;

class BlockMap {
 public:
  static constexpr std::size_t kUnit = 4 * kKiB;

  // One word, so that a reader who holds a neighbouring block never sees half of a change.
  class Entry {
   public:
    constexpr Entry() = default;
    // The class is here as well as in the slab, which saves free() one load in a row.
    Entry(Slab* slab, SizeClass size_class)
        : bits_(static_cast<std::int64_t>(address_of(slab) << kSlabShift | size_class)) {}
    Entry(Address start, std::uint32_t size, bool is_cached)
        : bits_(INT64_MIN | std::int64_t{size} << kSizeShift | (is_cached ? kCached : 0) |
                static_cast<std::int64_t>(start % kUnit)) {}

    bool is_slab() const { return bits_ > 0; }
    Slab& slab() const { return *reinterpret_cast<Slab*>(bits_ >> kSlabShift); }
    SizeClass size_class() const { return static_cast<SizeClass>(bits_); }

    bool is_medium_at(Address start) const { return bits_ < 0 && (bits_ ^ start) % kUnit == 0; }
    std::uint32_t medium_size() const { return static_cast<std::uint32_t>(bits_ >> kSizeShift); }
    bool is_cached() const { return (bits_ & kCached) != 0; }

   private:
    static constexpr std::int64_t kCached = kUnit;
    static constexpr int kSlabShift = 8, kSizeShift = 16;

    std::int64_t bits_ = 0;
  };

  Entry find(Address address) const {
    const Leaf* leaf = leaves_[leaf_index(address)].load(std::memory_order_acquire);
    if (leaf == nullptr) [[unlikely]] {
      return {};
    }
    return (*leaf)[entry_index(address)].load(std::memory_order_acquire);
  }
  // Makes room for the address's entry. False if the kernel refuses.
  [[nodiscard]] bool reserve(Address address) {
    return leaves_[leaf_index(address)].load(std::memory_order_acquire) != nullptr ||
           add_leaf(address);
  }
  void set(Address address, Entry entry) {
    Leaf* leaf = leaves_[leaf_index(address)].load(std::memory_order_relaxed);
    (*leaf)[entry_index(address)].store(entry, std::memory_order_release);
  }

 private:
  // A leaf covers 4 GiB. The kernel gives addresses beyond 48 bits only to those who ask for them.
  using Leaf = std::array<std::atomic<Entry>, 4 * kGiB / kUnit>;
  static std::size_t leaf_index(Address address) {
    return static_cast<std::uint16_t>(address >> 32);
  }
  static std::size_t entry_index(Address address) {
    return static_cast<std::uint32_t>(address) / kUnit;
  }
  bool add_leaf(Address address);

  std::array<std::atomic<Leaf*>, 1 << 16> leaves_{};
};

inline constinit BlockMap block_map;

}  // namespace ebbtide::preload
