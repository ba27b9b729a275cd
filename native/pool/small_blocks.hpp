// Small blocks come from a pool of their own, so that they keep no large block's page alive.
#pragma once

#include <cstddef>

namespace ebbtide {

// Not a whole page: a hole between blocks of nearly a page seldom empties one, whereas among large
// blocks they fill holes that would stay.
constexpr bool is_small_block(std::size_t size, std::size_t page_size) {
  return size < page_size / 2;
}

}  // namespace ebbtide
