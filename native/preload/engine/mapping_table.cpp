#include "preload/engine/mapping_table.hpp"

namespace ebbtide::preload {

bool MappingTable::open(Range zone, std::size_t page_size) {
  // Readers take no lock, so the entries never move. This is 16 times the kernel's usual limit.
  constexpr std::size_t kMaxRuns = std::size_t{1} << 20;
  shift_ = std::countr_zero(page_size);
  if (!entries_.grow(kMaxRuns) || !touched_.grow((zone.size >> shift_) / 64 + 1)) return false;
  entries_[0] = zone.start | static_cast<Entry>(Mapping::kUnused);
  count_ = 1;
  zone_start_ = zone.start;
  zone_size_ = zone.size;
  return true;
}

// During a change the answer is arbitrary, but it holds the address, so that every loop ends.
Run MappingTable::at(Address address) const {
  const Run found = run(index_at(address));
  if (found.range.contains(address)) return found;
  return {Range::between(address, zone().end()), found.kind};
}

Range MappingTable::find_unmapped(Address lowest, std::size_t size, std::size_t alignment) const {
  Address start = round_up(lowest, alignment);
  for (std::size_t index = index_at(lowest); index < count_; ++index) {
    const Run next = run(index);
    if (is_mapped(next.kind)) {
      start = std::max(start, round_up(next.range.end(), alignment));
    } else if (start + size <= next.range.end()) {
      return {start, size};
    }
  }
  return {};
}

bool MappingTable::set(Range range, Mapping kind) {
  if (count_ + 2 > entries_.size()) return false;
  for_each_in(range, [&](Run old) { mapped_bytes_ -= is_mapped(old.kind) ? old.range.size : 0; });
  if (is_mapped(kind)) mapped_bytes_ += range.size;

  // The entries from `first` to `last` give way to at most two.
  const std::size_t first = range.start == zone().start ? 0 : index_at(range.start - 1) + 1;
  const std::size_t last = index_at(range.end());
  const Mapping following = run(last).kind;
  const bool starts_run = first == 0 || run(first - 1).kind != kind;
  const bool ends_run = range.end() != zone().end() && following != kind;
  move_entries(last + 1, first + (starts_run ? 1 : 0) + (ends_run ? 1 : 0));
  if (starts_run) entries_[first] = range.start | static_cast<Entry>(kind);
  if (ends_run)
    entries_[first + (starts_run ? 1 : 0)] = range.end() | static_cast<Entry>(following);
  return true;
}

void MappingTable::set_touched(Address address, bool is_touched) {
  const std::size_t page = page_at(address);
  const std::uint64_t bit = std::uint64_t{1} << (page % 64);
  std::atomic<std::uint64_t>& word = touched_[page / 64];
  word = is_touched ? word | bit : word & ~bit;
}

Run MappingTable::run(std::size_t index) const {
  const Address end = index + 1 < count_ ? entry(index + 1) & ~kKindBits : zone().end();
  return {Range::between(entry(index) & ~kKindBits, end),
          static_cast<Mapping>(entry(index) & kKindBits)};
}

std::size_t MappingTable::index_at(Address address) const {
  std::size_t low = 0;
  for (std::size_t high = count_; high - low > 1;) {
    const std::size_t middle = low + (high - low) / 2;
    ((entry(middle) & ~kKindBits) <= address ? low : high) = middle;
  }
  return low;
}

// Moves every entry from `from` on, so that the first of them is at `to`.
void MappingTable::move_entries(std::size_t from, std::size_t to) {
  const std::size_t moved = count_ - from;
  for (std::size_t step = 0; from != to && step < moved; ++step) {
    const std::size_t offset = to < from ? step : moved - 1 - step;
    entries_[to + offset].store(entry(from + offset), std::memory_order_relaxed);
  }
  count_ = to + moved;
}

}  // namespace ebbtide::preload
