#include "pages/occupancy.hpp"

#include <algorithm>

namespace ebbtide {
namespace {

// Shorter blocks are usually used in the order of their addresses, and worth reading past.
constexpr std::size_t kLongBlockPages = 8;

}  // namespace

bool Occupancy::open(Range space, std::size_t page_size) {
  base_ = space.start;
  shift_ = std::countr_zero(page_size);
  const std::size_t pages = space.size >> shift_;
  return uses_.grow(pages) && freed_.grow(pages / 64 + 1);
}

void Occupancy::occupy(Range block) {
  const std::size_t end = block.end() - base_;
  const bool is_long = (block.size >> shift_) >= kLongBlockPages;
  std::size_t page = (block.start - base_) >> shift_;
  for (std::size_t at = block.start - base_; at < end; ++page) {
    const std::size_t next = std::min((page + 1) << shift_, end);
    PageUse use = uses_[page].load(std::memory_order_relaxed);
    use.live_bytes += next - at;
    if (is_long && next == end) use.ends_block = 1;
    uses_[page].store(use, std::memory_order_release);
    at = next;
  }
  if (page >= pages_ever()) {
    pages_ever_.store(std::min(page + 1, uses_.size()), std::memory_order_release);
  }
}

void Occupancy::release(Range block) {
  const std::size_t end = block.end() - base_;
  const bool is_long = (block.size >> shift_) >= kLongBlockPages;
  std::uint64_t frees = 0;
  for (std::size_t at = block.start - base_; at < end;) {
    const std::size_t page = at >> shift_;
    const std::size_t next = std::min((page + 1) << shift_, end);
    PageUse use = uses_[page].load(std::memory_order_relaxed);
    use.live_bytes -= next - at;
    if (use.is_free() || (is_long && next == end)) use.ends_block = 0;
    if (use.is_free()) {
      ++use.generation;
      frees |= std::uint64_t{1} << (page % 64);
    }
    uses_[page].store(use, std::memory_order_release);
    at = next;
    if (frees != 0 && (at == end || page % 64 == 63)) report_frees(page, std::exchange(frees, 0));
  }
}

void Occupancy::report_frees(PageIndex any_in_word, std::uint64_t frees) {
  freed_[any_in_word / 64].fetch_or(frees);
  if (!any_freed_.load()) any_freed_.store(true);
}

}  // namespace ebbtide
