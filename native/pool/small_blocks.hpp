// Small blocks come from a pool of their own, so that they keep no large block's page alive.
#pragma once

#include <cstddef>

namespace ebbtide {

// The limit is half a page, not a whole one. Freeing a block of nearly a page among others like it
// seldom empties a page. Among large blocks, it fills a hole that would otherwise stay.
constexpr bool is_small_block(std::size_t size, std::size_t page_size) {
  return size < page_size / 2;
}

}  // namespace ebbtide
