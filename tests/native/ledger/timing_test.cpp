// Decisions that depend on time give the same answer on a machine of any speed.
#include "ledger/timing.hpp"

#include <doctest/doctest.h>

#include "platform/median.hpp"

namespace ebbtide {
namespace {

TEST_CASE("a running median follows a change of speed, and ignores a rare delay") {
  RunningMedian median;
  for (const sys::Nanoseconds usual : {50'000, 400'000, 8'000}) {
    for (int sample = 1; sample <= 200; ++sample)
      median.add(sample % 9 == 0 ? 1000 * usual : usual);
    CHECK(median.value() > usual * 4 / 5);
    CHECK(median.value() < usual * 5 / 4);
  }
}

TEST_CASE("a wait for memory lasts while any disk makes progress, and ends when none is made") {
  for (const sys::Nanoseconds transfer : {sys::kMillisecond / 2, sys::kSecond, 60 * sys::kSecond}) {
    CAPTURE(transfer);
    JobTotals totals{};
    ProgressWatch watch;
    sys::Nanoseconds now = 0;
    for (std::int64_t held = 1000; held > 0; --held) {
      record_transfer(totals, transfer);
      REQUIRE(watch.is_falling(held, now, patience(totals)));
      REQUIRE(watch.is_falling(held, now += transfer, patience(totals)));
    }
    CHECK(!watch.is_falling(1, now + 50 * (transfer + kLongestRound), patience(totals)));
  }
}

TEST_CASE("one slow transfer is forgotten") {
  JobTotals totals{};
  record_transfer(totals, 10 * sys::kSecond);
  for (int count = 0; count < 200; ++count) record_transfer(totals, sys::kMillisecond);
  CHECK(response_time(totals) < 2 * kLongestRound);
}

}  // namespace
}  // namespace ebbtide
