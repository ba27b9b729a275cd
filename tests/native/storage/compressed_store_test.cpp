#include "storage/compressed_store.hpp"

#include <doctest/doctest.h>

#include <map>
#include <random>
#include <vector>

namespace ebbtide {
namespace {

TEST_CASE("the compressed store keeps its entries as they move, and reuses all that is freed") {
  struct Kept {
    CompressedStore::Place place;
    std::vector<std::byte> bytes;
  };
  CompressedStore store;
  REQUIRE(store.open(4 * kKiB, 6 * kMiB));
  std::mt19937 random(1);
  std::map<std::uint32_t, Kept> kept;
  const auto remove = [&](std::uint32_t owner) {
    const Kept gone = kept.extract(owner).mapped();
    REQUIRE(std::ranges::equal(store.at(gone.place).bytes, gone.bytes));
    if (const std::optional<std::uint32_t> moved = store.remove(gone.place)) {
      kept.at(*moved).place = gone.place;
    }
  };
  for (int step = 0; step < 20000; ++step) {
    const std::uint32_t owner = random() % 2000;
    if (kept.contains(owner)) remove(owner);
    if (random() % 4 == 0) continue;
    // The sizes drift, so that slabs pass from one size to another.
    const std::size_t size = 1 + (step / 4 + random() % 500) % store.largest_entry();
    std::vector bytes(size, static_cast<std::byte>(random()));
    REQUIRE(store.has_room());
    kept[owner] = {store.add({owner, Encoding::kLz4, bytes}), bytes};
  }
  while (!kept.empty()) remove(kept.begin()->first);
  CHECK(store.bytes() == 0);
}

}  // namespace
}  // namespace ebbtide
