#include "support/parts.hpp"

namespace ebbtide {
namespace {

TEST_CASE("frames are created within the budget, and beyond it only by force") {
  Parts parts(3);
  while (const std::optional<Frame> frame = parts.frames.try_create()) {
    parts.frames.keep_idle(*frame);
  }
  CHECK(parts.frames.count() == 3);
  Frame frame = 0;
  REQUIRE(parts.frames.force_create(frame).ok());
  CHECK(parts.frames.allowance() == -1);
  CHECK(parts.frames.check() != nullptr);  // nothing holds that frame
  parts.frames.convert_to_subpage_frame(frame);
  CHECK(parts.verdict() == "sound");
}

TEST_CASE("the reclaimer takes a free page's frame before it evicts a live page") {
  Parts parts(3);
  for (const PageIndex index : {0, 1, 2}) parts.write(index);
  parts.pages.occupancy().release(parts.pages.range(parts.pages[1]));
  parts.write(3);
  CHECK(parts.memory.written_bytes() == 0);
  parts.write(4);
  CHECK(parts.memory.written_bytes() == Parts::kPage);
  CHECK(parts.verdict() == "sound");
}

TEST_CASE("the I/O threads follow a budget that falls, and touches one that rises") {
  Parts parts(16);
  for (PageIndex index = 0; index < 16; ++index) parts.write(index);
  parts.ledger.set_budget(6 * Parts::kPage, Parts::kPage);
  parts.io_threads.run_until_idle();
  CHECK(parts.frames.count() == 5);
  parts.ledger.set_budget(12 * Parts::kPage, 0);
  for (PageIndex index = 0; index < 16; ++index) parts.write(index);
  CHECK(parts.frames.count() == 12);
  CHECK(parts.verdict() == "sound");
}

}  // namespace
}  // namespace ebbtide
