// Moves a batch of subpages between plain bytes and the forms in which they are kept. Neighbours
// share one transfer, and all the transfers are under way at once.
//
// Signal-safe. One thread at a time uses a batch, and needs no lock for that.
#pragma once

#include "storage/disk_tier.hpp"

namespace ebbtide {

// Where a subpage's contents are.
enum class Home : std::uint8_t {
  kSlot,    // at its own place in its page's slot
  kWord,    // in its record, since they are one word repeated
  kStore,   // compressed, in memory
  kMemory,  // at its address
};

// How subpages are compressed, if at all.
struct Packing {
  Encoding encoding = Encoding::kRaw;
  std::uint16_t max_size = 0;  // a larger result would not pay for its memory
};

class SubpageBatch {
 public:
  static constexpr std::size_t kMaxItems = 128;
  struct Item {
    std::uint32_t id;
    std::uint32_t checksum;
    std::int64_t position;  // in the spill file
    std::uint64_t word;
    std::uint16_t packed_size;
    Encoding encoding;
    Home home;
    bool is_dirty;  // the slot does not hold these contents
  };

  [[nodiscard]] bool open(DiskTier& disk, std::size_t subpage_size, std::size_t capacity);
  // In the child of a fork.
  void forget_transfers() { io_.forget(); }

  std::size_t subpage_size() const { return size_; }
  std::size_t capacity() const { return items_.size(); }
  bool is_full() const { return count_ == capacity(); }
  std::span<Item> items() { return {items_.data(), count_}; }
  Item& add() { return items_[count_++] = {}; }
  void clear() { count_ = 0; }
  // Calls `visit` for each longest span of neighbours in one slot that have the same `kind`.
  template <class Kind, class Visit>
  Status for_each_run(Kind kind, Visit visit);

  // Until the next clear, the plain bytes lie at `bytes`, one item's after another. With null, they
  // lie in the batch's own buffer.
  void place_plain_bytes(std::byte* bytes) { plain_ = bytes != nullptr ? bytes : buffer_.data(); }
  std::byte* plain(const Item& item) { return plain_ + offset_of(item); }
  std::byte* packed(const Item& item) { return &packed_[offset_of(item)]; }

  // Makes the plain bytes of every item that is not in memory, and checks them.
  Status load();
  // Returns the size of the packed bytes, or 0 if they would be too many.
  std::size_t pack(const Item& item, Packing packing);
  // For an item with plain bytes. Only write() is then left.
  void make_slot_home(Item& item);
  // The same, but the item gets the cheapest home that holds its bytes.
  void choose_home(Item& item, Packing packing);
  // Writes the dirty items whose home is their slot, or else `all` dirty items. They become clean.
  Status write(bool all);
  // Adds the items that were saved or loaded without the disk to the job's figures.
  void count_unmoved(bool were_saved);

 private:
  std::size_t offset_of(const Item& item) const { return (&item - items_.data()) * size_; }
  std::uint32_t checksum_of(const Item& item);
  Status unpack(const Item& item);

  DiskTier* disk_ = nullptr;
  std::size_t size_ = 0;
  std::size_t slot_size_ = 0;
  MappedArray<Item> items_;
  std::size_t count_ = 0;
  std::byte* plain_ = nullptr;
  MappedArray<std::byte> buffer_, packed_;
  MappedArray<AsyncIo::Transfer> transfers_;
  AsyncIo io_;
  Coder encoder_, decoder_;
};

template <class Kind, class Visit>
Status SubpageBatch::for_each_run(Kind kind, Visit visit) {
  const auto step = static_cast<std::int64_t>(size_);
  for (std::size_t first = 0, end = 1; first < count_; first = end++) {
    while (end < count_ && items_[end].position == items_[end - 1].position + step &&
           items_[end].position % slot_size_ != 0 && kind(items_[end]) == kind(items_[first])) {
      ++end;
    }
    EBBTIDE_TRY(visit(items().subspan(first, end - first)));
  }
  return {};
}

}  // namespace ebbtide
