#include "preload/memory/region_table.hpp"

#include <algorithm>

namespace ebbtide::preload {

std::optional<Region> RegionTable::at(Address address) const {
  const std::size_t index = first_ending_after(address);
  if (index == count_ || !regions_[index].range.contains(address)) return std::nullopt;
  return regions_[index];
}

std::optional<Region> RegionTable::first_in(Range range) const {
  const std::size_t index = first_ending_after(range.start);
  if (index == count_) return std::nullopt;
  Region part = regions_[index];
  part.range = part.range.overlap(range);
  if (part.range.empty()) return std::nullopt;
  return part;
}

bool RegionTable::set(const Region& region) {
  if (!erase(region.range)) return false;
  const std::size_t index = first_ending_after(region.range.start);
  insert(index, region);
  merge_with_next(index);
  if (index != 0) merge_with_next(index - 1);
  return true;
}

bool RegionTable::erase(Range range) {
  constexpr std::size_t kMaxAdded = 2;  // one region can become three
  if (count_ + kMaxAdded > regions_.size() && !regions_.grow(2 * count_ + 64)) return false;
  split_at(range.start);
  split_at(range.end());
  const std::size_t first = first_ending_after(range.start);
  remove(first, first_ending_after(range.end()) - first);
  return true;
}

std::size_t RegionTable::first_ending_after(Address address) const {
  const std::span all(regions_.data(), count_);
  const auto ends_earlier = [&](const Region& each) { return each.range.end() <= address; };
  return std::ranges::partition_point(all, ends_earlier) - all.begin();
}

void RegionTable::split_at(Address address) {
  const std::size_t index = first_ending_after(address);
  if (index == count_ || regions_[index].range.start >= address) return;
  Region upper = regions_[index];
  regions_[index].range = Range::between(upper.range.start, address);
  upper.range = Range::between(address, upper.range.end());
  insert(index + 1, upper);
}

void RegionTable::insert(std::size_t index, const Region& region) {
  Region* const all = regions_.data();
  std::copy_backward(all + index, all + count_, all + count_ + 1);
  all[index] = region;
  ++count_;
}

void RegionTable::remove(std::size_t first, std::size_t count) {
  if (count == 0) return;
  Region* const all = regions_.data();
  std::copy(all + first + count, all + count_, all + first);
  count_ -= count;
}

void RegionTable::merge_with_next(std::size_t index) {
  if (index + 1 == count_) return;
  Region& lower = regions_[index];
  const Region& upper = regions_[index + 1];
  if (lower.range.end() != upper.range.start ||
      lower.reservation.start != upper.reservation.start || lower.kind != upper.kind ||
      lower.protection != upper.protection || lower.to_original != upper.to_original) {
    return;
  }
  lower.range.size += upper.range.size;
  remove(index + 1, 1);
}

}  // namespace ebbtide::preload
