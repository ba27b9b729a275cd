// Replays allocations through the pool, on integers alone.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>

#include <unordered_map>

#include "pool/pool.hpp"
#include "pool/small_blocks.hpp"

namespace nb = nanobind;
using namespace nb::literals;

namespace ebbtide::bindings {
namespace {

template <class T>
using Column = nb::ndarray<T, nb::ndim<1>, nb::c_contig, nb::device::cpu>;

constexpr std::size_t kSpace = std::size_t{1} << 62;

// Counts the pages that hold live bytes, as Occupancy does, but in constant time for any block:
// only the pages at a block's ends can be shared.
class LivePages {
 public:
  explicit LivePages(std::size_t page_size) : page_size_(page_size) {}

  void add(Range block) { change(block, 1); }
  void remove(Range block) { change(block, -1); }
  std::int64_t bytes() const {
    return (inner_ + static_cast<std::int64_t>(ends_.size())) *
           static_cast<std::int64_t>(page_size_);
  }

 private:
  void change(Range block, int by) {
    const std::size_t first = block.start / page_size_;
    const std::size_t last = (block.end() - 1) / page_size_;
    if (last > first) inner_ += by * static_cast<std::int64_t>(last - first - 1);
    for (const std::size_t page : {first, last}) {
      ends_[page] += by;
      if (ends_[page] == 0) ends_.erase(page);
    }
  }

  std::size_t page_size_;
  std::int64_t inner_ = 0;
  std::unordered_map<std::size_t, int> ends_;  // how many ends of blocks each page holds
};

// A step of `index` allocates that block, and a step of `~index` frees it. This fills in each
// block's address, and the bytes of the pages that are in use after each step.
void place(const Column<const std::int64_t>& sizes, const Column<const std::int64_t>& steps,
           std::size_t page_size, const Column<std::int64_t>& addresses,
           const Column<std::int64_t>& physical) {
  if (page_size == 0 || addresses.size() != sizes.size() || physical.size() != steps.size()) {
    throw nb::value_error("the page size is zero, or the columns' lengths differ");
  }
  Pool small({.space = Range::between(page_size, kSpace / 4)});
  Pool large({.space = Range::between(kSpace / 4, kSpace)});
  LivePages pages(page_size);
  for (std::size_t step = 0; step < steps.size(); ++step) {
    const bool allocates = steps(step) >= 0;
    const auto index = static_cast<std::size_t>(allocates ? steps(step) : ~steps(step));
    if (index >= sizes.size()) throw nb::value_error("a step names no block");
    const Request request{.size = static_cast<std::size_t>(sizes(index))};
    Pool& pool = is_small_block(request.size, page_size) ? small : large;
    if (allocates) {
      const std::optional<Block> block = pool.allocate(request);
      if (!block) throw std::bad_alloc();
      addresses(index) = static_cast<std::int64_t>(block->range.start);
      pages.add(block->range);
    } else {
      const std::optional<Block> block = pool.free(addresses(index));
      if (!block) throw nb::value_error("a step frees a block that is not live");
      pages.remove(block->range);
    }
    physical(step) = pages.bytes();
  }
}

}  // namespace
}  // namespace ebbtide::bindings

NB_MODULE(_placement, module) {
  module.def("place", &ebbtide::bindings::place, "sizes"_a, "steps"_a, nb::kw_only(), "page_size"_a,
             "addresses"_a.noconvert(), "physical"_a.noconvert());
}
