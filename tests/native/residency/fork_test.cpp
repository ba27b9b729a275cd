#include "support/pager.hpp"
#include "support/traced_child.hpp"

namespace ebbtide {
namespace {

constexpr std::size_t kFrames = 24, kPages = 28;

bool write_pages(Pager& pager, Range range, std::uint64_t salt) {
  Toucher toucher(pager);
  for (Address page = range.start; page < range.end(); page += kPagerPage) {
    if (!toucher.write(page, page + salt).ok()) return false;
  }
  return true;
}

bool pages_hold(Pager& pager, Range range, std::uint64_t salt) {
  Toucher toucher(pager);
  for (Address page = range.start; page < range.end(); page += kPagerPage) {
    if (!toucher.holds(page, page + salt)) return false;
  }
  return true;
}

// Copies shared frames, writes shared frames out for its parent, and prepares a fork of its own.
bool work_as_child(Pager& pager) {
  const bool copied = write_pages(pager, pager.pages(kPages - 3, 3), 2) &&
                      pager.engine.offload(pager.pages(kPages - 6, 4)).ok() &&
                      pages_hold(pager, pager.pages(0, 2), 1);
  const bool forked = pager.engine.before_fork(0).ok();
  pager.engine.after_fork_in_parent();
  return copied && forked && pages_hold(pager, pager.pages(kPages - 3, 3), 2) &&
         pager.engine.discard(pager.pages(0, 2)).ok();
}

TEST_CASE("a shared frame that one holder has saved is not kept by the other" *
          doctest::skip(!TracedChild::is_allowed())) {
  Pager pager(kFrames, {.splits = false});
  const Range all = pager.pages(0, 16);
  pager.engine.occupancy().occupy(all);
  REQUIRE(write_pages(pager, all, 1));
  REQUIRE(pager.engine.before_fork(0).ok());
  TracedChild child(
      [&] {
        pager.engine.after_fork_in_child();
        static_cast<void>(pager.engine.offload(all));
      },
      [] { return true; });
  pager.engine.after_fork_in_parent();
  REQUIRE(pager.ledger.totals().slots.claimed == 16);
  pager.ledger.set_budget(12 * kPagerPage, 0);
  pager.engine.do_background_work();
  REQUIRE(pager.engine.rebalance(false).ok());
  CHECK(pager.ledger.resident_bytes() == 0);
  CHECK(pages_hold(pager, all, 1));
  CHECK(pager.ledger.totals().slots.claimed == 16);
}

TEST_CASE("shared frames are given up when they take too many mappings") {
  Pager pager(64, {.splits = false});
  const Range all = pager.pages(0, 48);
  pager.engine.occupancy().occupy(all);
  REQUIRE(write_pages(pager, all, 1));
  REQUIRE(pager.engine.before_fork(0).ok());
  pager.engine.after_fork_in_parent();
  pager.engine.limit_mappings(40);
  pager.engine.do_background_work();
  CHECK(pager.engine.mappings() <= 40);
  CHECK(pages_hold(pager, all, 1));
  CHECK(pager.verdict() == "sound");
}

TEST_CASE("a child that is killed at any system call costs its parent no byte and no slot" *
          doctest::skip(!TracedChild::is_allowed())) {
  Pager pager(kFrames, {.splits = false});
  const Range all = pager.pages(0, kPages);
  pager.engine.occupancy().occupy(all);
  int calls = 0;
  for (bool was_killed = true; was_killed; ++calls) {
    CAPTURE(calls);
    REQUIRE(write_pages(pager, all, 1));
    REQUIRE(pager.engine.before_fork(0).ok());
    REQUIRE(pager.ledger.totals().shares.claimed != 0);
    REQUIRE(pager.ledger.totals().slots.claimed != 0);
    TracedChild child([&] { pager.engine.after_fork_in_child(); },
                      [&] { return work_as_child(pager); });
    pager.engine.after_fork_in_parent();
    for (int call = 0; call < calls && was_killed; ++call) was_killed = child.run_one_system_call();
    CHECK((was_killed || child.has_succeeded()));
    child.kill();

    pager.engine.reap();
    REQUIRE(pager.engine.rebalance(false).ok());
    CHECK(pages_hold(pager, all, 1));
    CHECK(pager.verdict() == "sound");
    REQUIRE(pager.engine.discard(all).ok());
    pager.engine.release_spare(SIZE_MAX);
    CHECK(pager.ledger.totals().slots.claimed == 0);
    CHECK(pager.ledger.totals().shares_leaving == 0);
    CHECK(pager.ledger.resident_bytes() == 0);
  }
  CHECK(calls > 50);
}

}  // namespace
}  // namespace ebbtide
