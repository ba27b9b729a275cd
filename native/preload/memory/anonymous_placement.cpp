#include "preload/memory/anonymous_placement.hpp"

#include "preload/memory/anonymous_pages.hpp"

namespace ebbtide::preload::anonymous {
namespace {

// Mappings of half or a quarter of a page then fill it between them.
std::size_t alignment_for(std::size_t size) {
  const std::size_t page = engine().page_size();
  if (size >= page) return page;
  return std::has_single_bit(size) ? size : sys::page_size();
}

Range find(Address hint, std::size_t size) {
  if (zone().contains(hint)) {
    if (is_vacant({hint, size})) return {hint, size};
    // A compiler passes a hint in order to keep its code and its data close together.
    const Range near = table().find_unmapped(hint, size, alignment_for(size));
    if (!near.empty()) return near;
  }
  return table().find_unmapped(zone().start, size, alignment_for(size));
}

}  // namespace

bool is_vacant(Range range) {
  return zone().overlap(range).size == range.size && !table().any_in(range, is_mapped);
}

Range place(Address hint, std::size_t size) {
  // However many huge reservations a program makes, that leaves room for its smaller mappings.
  if (size > table().unmapped_bytes() / 2) return {};
  const Range range = find(hint, size);
  if (range.empty()) return {};
  // A page that was vacant starts afresh, so that its frame need not be cut for old holes.
  const std::size_t page = engine().page_size();
  const Range rest = Range::between(range.end(), round_up(range.end(), page));
  if (!zone().contains(hint) && !rest.empty() && is_vacant({rest.end() - page, page})) {
    change_kind(rest, Mapping::kUnused);
  }
  return range;
}

}  // namespace ebbtide::preload::anonymous
