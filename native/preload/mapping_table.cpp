#include "preload/mapping_table.hpp"

#include <algorithm>

namespace ebbtide::preload {

std::optional<Mapping> MappingTable::at(Address address) const {
  const std::size_t index = first_ending_after(address);
  if (index == count_ || !mappings_[index].range.contains(address)) return std::nullopt;
  return mappings_[index];
}

std::optional<Mapping> MappingTable::first_in(Range range) const {
  const std::size_t index = first_ending_after(range.start);
  if (index == count_) return std::nullopt;
  Mapping part = mappings_[index];
  part.range = part.range.overlap(range);
  if (part.range.empty()) return std::nullopt;
  return part;
}

bool MappingTable::set(const Mapping& mapping) {
  if (!erase(mapping.range)) return false;
  const std::size_t index = first_ending_after(mapping.range.start);
  insert(index, mapping);
  merge_with_next(index);
  if (index != 0) merge_with_next(index - 1);
  return true;
}

bool MappingTable::erase(Range range) {
  constexpr std::size_t kMaxAdded = 2;  // one mapping can become three
  if (count_ + kMaxAdded > mappings_.size() && !mappings_.grow(2 * count_ + 64)) return false;
  split_at(range.start);
  split_at(range.end());
  const std::size_t first = first_ending_after(range.start);
  remove(first, first_ending_after(range.end()) - first);
  return true;
}

std::size_t MappingTable::first_ending_after(Address address) const {
  const std::span all(mappings_.data(), count_);
  const auto ends_earlier = [&](const Mapping& each) { return each.range.end() <= address; };
  return std::ranges::partition_point(all, ends_earlier) - all.begin();
}

void MappingTable::split_at(Address address) {
  const std::size_t index = first_ending_after(address);
  if (index == count_ || mappings_[index].range.start >= address) return;
  Mapping upper = mappings_[index];
  mappings_[index].range = Range::between(upper.range.start, address);
  upper.range = Range::between(address, upper.range.end());
  insert(index + 1, upper);
}

void MappingTable::insert(std::size_t index, const Mapping& mapping) {
  Mapping* const all = mappings_.data();
  std::copy_backward(all + index, all + count_, all + count_ + 1);
  all[index] = mapping;
  ++count_;
}

void MappingTable::remove(std::size_t first, std::size_t count) {
  if (count == 0) return;
  Mapping* const all = mappings_.data();
  std::copy(all + first + count, all + count_, all + first);
  count_ -= count;
}

void MappingTable::merge_with_next(std::size_t index) {
  if (index + 1 == count_) return;
  Mapping& lower = mappings_[index];
  const Mapping& upper = mappings_[index + 1];
  if (lower.range.end() != upper.range.start ||
      lower.reservation.start != upper.reservation.start || lower.kind != upper.kind ||
      lower.is_protected != upper.is_protected || lower.to_original != upper.to_original) {
    return;
  }
  lower.range.size += upper.range.size;
  remove(index + 1, 1);
}

}  // namespace ebbtide::preload
