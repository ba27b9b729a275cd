#include "preload/memory/block_map.hpp"

#include "platform/memory.hpp"

namespace ebbtide::preload {

bool BlockMap::add_leaf(Address address) {
  auto* leaf = static_cast<Leaf*>(sys::map_private(sizeof(Leaf)));
  if (leaf == nullptr) return false;
  Leaf* none = nullptr;
  if (!leaves_[leaf_index(address)].compare_exchange_strong(none, leaf)) {
    sys::unmap(leaf, sizeof(Leaf));
  }
  return true;
}

}  // namespace ebbtide::preload
