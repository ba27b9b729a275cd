#include "storage/compressed_store.hpp"

#include <algorithm>
#include <cassert>
#include <cstring>

namespace ebbtide {

bool CompressedStore::open(std::size_t subpage_size, std::size_t max_bytes) {
  unit_ = subpage_size / kUnitsPerSubpage;
  const std::size_t slabs = std::min<std::size_t>(
      max_bytes / (kUnitsPerSlab * unit_) + spare_slabs(), UINT32_MAX / kUnitsPerSlab);
  return memory_.grow(slabs * kUnitsPerSlab * unit_) && below_.grow(slabs);
}

CompressedStore::Place CompressedStore::add(Entry entry) {
  assert(entry.bytes.size() <= largest_entry());
  const std::uint32_t units = units_for(entry.bytes.size());
  Stack& stack = stacks_[units];
  if (stack.slabs == 0 || stack.used_units + units > kUnitsPerSlab) {
    const std::uint32_t slab = take_slab();
    below_[slab] = stack.top;
    stack = {.top = slab, .used_units = 0, .slabs = stack.slabs + 1};
  }
  const Place place = stack.top * kUnitsPerSlab + stack.used_units;
  stack.used_units += units;
  const Header header{entry.owner, static_cast<std::uint16_t>(entry.bytes.size()), entry.encoding};
  std::byte* const to = &memory_[place * unit_];
  std::memcpy(to, &header, sizeof header);
  std::memcpy(to + sizeof header, entry.bytes.data(), header.size);
  bytes_ += units * unit_;
  ++entries_;
  return place;
}

CompressedStore::Entry CompressedStore::at(Place place) const {
  const Header header = header_at(place);
  return {header.owner, header.encoding, {&memory_[place * unit_ + sizeof header], header.size}};
}

std::optional<std::uint32_t> CompressedStore::remove(Place place) {
  const std::uint32_t units = units_for(header_at(place).size);
  Stack& stack = stacks_[units];
  stack.used_units -= units;
  bytes_ -= units * unit_;
  --entries_;
  const Place last = stack.top * kUnitsPerSlab + stack.used_units;
  if (last != place) std::memcpy(&memory_[place * unit_], &memory_[last * unit_], units * unit_);
  if (stack.used_units == 0) {
    release_slab(std::exchange(stack.top, below_[stack.top]));
    if (--stack.slabs != 0) stack.used_units = kUnitsPerSlab / units * units;
  }
  return last != place ? std::optional(header_at(place).owner) : std::nullopt;
}

CompressedStore::Header CompressedStore::header_at(Place place) const {
  Header header{};
  std::memcpy(&header, &memory_[place * unit_], sizeof header);
  return header;
}

std::uint32_t CompressedStore::take_slab() {
  assert(slabs_in_use_ < below_.size());
  ++slabs_in_use_;
  if (warm_count_ != 0) return warm_[--warm_count_];
  if (unused_count_ != 0) {
    --unused_count_;
    return std::exchange(first_unused_, below_[first_unused_]);
  }
  return slabs_ever_++;
}

void CompressedStore::release_slab(std::uint32_t slab) {
  --slabs_in_use_;
  if (warm_count_ < warm_.size()) {
    warm_[warm_count_++] = slab;
    return;
  }
  const std::size_t size = kUnitsPerSlab * unit_;
  sys::advise({address_of(&memory_[slab * size]), size}, MADV_DONTNEED);
  below_[slab] = std::exchange(first_unused_, slab);
  ++unused_count_;
}

}  // namespace ebbtide
