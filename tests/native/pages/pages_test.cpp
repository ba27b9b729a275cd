#include "pages/pages.hpp"

#include <doctest/doctest.h>

#include <vector>

#include "backend/counting_backend.hpp"

namespace ebbtide {
namespace {

struct OnePage {
  OnePage() {
    REQUIRE(pages.open({}));
    pages.occupancy().occupy(pages.range(page()));
    pages.give_frame(page(), 0);
    REQUIRE(pages.attach(page(), Access::kWrite).ok());
  }
  Page& page() { return pages[3]; }
  int reported_frees() {
    int count = 0;
    pages.collect_frees([&](Page&) { ++count; });
    return count;
  }

  CountingBackend backend{{kGiB, 16 * kMiB}, kMiB};
  Ledger ledger;
  Account account{ledger};
  Pages pages{backend, account};
};

TEST_CASE_FIXTURE(OnePage, "a page that becomes writable becomes dirty") {
  pages.mark_clean(page());
  CHECK(!page().is_writable());
  REQUIRE(pages.protect(page(), Access::kWrite).ok());
  CHECK(page().is_dirty());
  CHECK(pages.check() == nullptr);
}

TEST_CASE_FIXTURE(OnePage, "a free is reported once the page is neither busy nor pinned") {
  pages.add_pin(page());
  {
    const Pages::Busy busy(pages, page());
    pages.occupancy().release(pages.range(page()));
    CHECK(reported_frees() == 0);
  }
  CHECK(reported_frees() == 0);
  pages.drop_pin(page());
  CHECK(reported_frees() == 1);
  CHECK(reported_frees() == 0);
}

TEST_CASE_FIXTURE(OnePage, "a frame holds freed data only if no new owner could have reached it") {
  const auto free_and_allocate = [&] {
    pages.occupancy().release(pages.range(page()));
    pages.occupancy().occupy(pages.range(page()));
  };
  free_and_allocate();
  REQUIRE(pages.park(page()).ok());
  CHECK(!pages.frame_holds_freed_data(page()));
  free_and_allocate();
  CHECK(pages.frame_holds_freed_data(page()));
}

TEST_CASE_FIXTURE(OnePage, "the check finds a page that has left its queue") {
  pages.dequeue(page());
  CHECK(pages.check() != nullptr);
}

}  // namespace
}  // namespace ebbtide
