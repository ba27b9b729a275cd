#include "support/parts.hpp"

namespace ebbtide {
namespace {

Status park_and_save(Parts& parts, Page& page) {
  EBBTIDE_TRY(parts.pages.park(page));
  const Status saved = parts.storage.save(page);
  parts.pages.enqueue_as_used(page);
  return saved;
}

TEST_CASE("a write releases the page's copy") {
  Parts parts(4);
  REQUIRE(park_and_save(parts, parts.write(0)).ok());
  CHECK(parts.storage.cached_bytes() == Parts::kPage);
  parts.write(0);
  CHECK(parts.storage.cached_bytes() == 0);
  CHECK(parts.verdict() == "sound");
}

TEST_CASE("with every tier full, a page in memory gives up its copy for another") {
  Parts parts(4, 1);
  REQUIRE(park_and_save(parts, parts.write(0)).ok());
  CHECK(park_and_save(parts, parts.write(1)).ok());
  CHECK(parts.pages[0].is_dirty());

  REQUIRE(parts.evictor.evict(parts.pages[1]).ok());
  CHECK(park_and_save(parts, parts.pages[0]).failure == Failure::kSpillLimit);
  CHECK(parts.pages[0].is_dirty());
  CHECK(parts.verdict() == "sound");
}

}  // namespace
}  // namespace ebbtide
