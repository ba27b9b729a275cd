// Decisions that depend on time give the same answer on a machine of any speed.
#include "ledger/timing.hpp"

#include <doctest/doctest.h>

#include "platform/median.hpp"
#include "policy/fault_rate.hpp"

namespace ebbtide {
namespace {

// Whether a thread that computes for `gap` between its faults comes to count as is_sparse.
bool is_sparse_with(sys::Nanoseconds gap, PageCosts costs) {
  FaultRate fault_rate{};
  sys::Nanoseconds now = 0;
  for (int fault = 0; fault < 400; ++fault) {
    pace.begin_fault(now += gap, costs);
    pace.end_fault(now += 5 * costs.move);
  }
  return pace.is_sparse();
}

TEST_CASE("a gather is told from a scan at every speed of the processor") {
  for (const sys::Nanoseconds scan : {10'000, 60'000, 250'000, 4'000'000}) {
    for (const sys::Nanoseconds move : {scan / 40, scan / 8, scan / 3}) {
      CAPTURE(scan);
      CAPTURE(move);
      // A gather pays for the signal and little else. A scan reads the page too.
      CHECK(is_sparse_with(move + scan / 50, {scan, move}));
      CHECK(!is_sparse_with(move + scan / 2, {scan, move}));
    }
  }
  CHECK(!is_sparse_with(1, {0, 0}));  // nothing has been measured yet
}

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
