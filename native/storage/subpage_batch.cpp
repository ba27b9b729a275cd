#include "storage/subpage_batch.hpp"

#include <algorithm>

#include "platform/checksum.hpp"

namespace ebbtide {

bool SubpageBatch::open(DiskTier& disk, std::size_t subpage_size, std::size_t capacity) {
  disk_ = &disk;
  io_.set_capacity(capacity);
  size_ = subpage_size;
  slot_size_ = disk.file().position(1);
  return buffer_.grow(capacity * size_) && packed_.grow(capacity * size_) &&
         transfers_.grow(capacity) && items_.grow(capacity);
}

Status SubpageBatch::load() {
  const auto is_in_slot = [](const Item& item) { return item.home == Home::kSlot; };
  std::size_t count = 0;
  // One read covers the items between those in the slot too, which are then made over it.
  const auto request = [&](std::span<Item> run) {
    while (!run.empty() && !is_in_slot(run.front())) run = run.subspan(1);
    while (!run.empty() && !is_in_slot(run.back())) run = run.first(run.size() - 1);
    if (!run.empty())
      transfers_[count++] = {plain(run[0]), run.size() * size_, run[0].position, false};
    return Status{};
  };
  EBBTIDE_TRY(for_each_run([](const Item&) { return true; }, request));
  EBBTIDE_TRY(disk_->file().transfer_parts(io_, false, {transfers_.data(), count}));
  for (const Item& item : items()) {
    if (item.home == Home::kWord) {
      repeat_word(item.word, {plain(item), size_});
    } else if (item.home != Home::kMemory) {
      if (item.home == Home::kStore) EBBTIDE_TRY(unpack(item));
      if (checksum_of(item) != item.checksum) return {Failure::kChecksum};
    }
  }
  return {};
}

Status SubpageBatch::unpack(const Item& item) {
  const Codecs& codecs = *disk_->codecs();
  if (!decoder_.is_open() && !decoder_.open_for_decoding(codecs, size_)) {
    return {Failure::kMapping, ENOMEM};
  }
  const bool is_sound = decode(codecs, decoder_, item.encoding, {packed(item), item.packed_size},
                               {plain(item), size_});
  return is_sound ? Status{} : Status{Failure::kChecksum};
}

std::size_t SubpageBatch::pack(const Item& item, Packing packing) {
  if (packing.encoding == Encoding::kRaw) return 0;
  const Codecs& codecs = *disk_->codecs();
  if (!encoder_.is_open() && !encoder_.open_for_encoding(codecs, size_)) return 0;
  return encode(codecs, encoder_, packing.encoding, {plain(item), size_},
                {packed(item), packing.max_size});
}

void SubpageBatch::make_slot_home(Item& item) {
  item.checksum = checksum_of(item);
  item.home = Home::kSlot;
}

void SubpageBatch::choose_home(Item& item, Packing packing) {
  make_slot_home(item);
  if (disk_->compression() == Compression::kNever) return;
  if (const std::optional<std::uint64_t> word = repeated_word({plain(item), size_})) {
    item.home = Home::kWord;
    item.word = *word;
  } else if (const std::size_t size = pack(item, packing); size != 0) {
    item.home = Home::kStore;
    item.encoding = packing.encoding;
    item.packed_size = static_cast<std::uint16_t>(size);
  }
}

Status SubpageBatch::write(bool all) {
  const auto needs_write = [all](const Item& item) {
    return item.is_dirty && (all || item.home == Home::kSlot);
  };
  std::size_t count = 0;
  EBBTIDE_TRY(for_each_run(needs_write, [&](std::span<Item> run) {
    if (needs_write(run[0])) {
      transfers_[count++] = {plain(run[0]), run.size() * size_, run[0].position, false};
    }
    return Status{};
  }));
  EBBTIDE_TRY(disk_->file().transfer_parts(io_, true, {transfers_.data(), count}));
  for (Item& item : items()) item.is_dirty = item.is_dirty && !needs_write(item);
  return {};
}

void SubpageBatch::count_unmoved(bool were_saved) {
  const std::size_t count = std::ranges::count_if(items(), [&](const Item& item) {
    return (item.home == Home::kWord || item.home == Home::kStore) &&
           (item.is_dirty || !were_saved);
  });
  if (count != 0) disk_->count_unmoved(were_saved, count * size_);
}

std::uint32_t SubpageBatch::checksum_of(const Item& item) {
  return checksum(plain(item), size_, item.position % slot_size_);
}

}  // namespace ebbtide
