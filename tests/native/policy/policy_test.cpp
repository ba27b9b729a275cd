#include "policy/fault_rate.hpp"
#include "support/parts.hpp"

namespace ebbtide {
namespace {

// Whether a thread that computes for `gap` between its faults comes to count as sparse.
bool is_sparse_with(sys::Nanoseconds gap, PageCosts costs) {
  FaultRate fault_rate{};
  sys::Nanoseconds now = 0;
  for (int fault = 0; fault < 400; ++fault) {
    fault_rate.begin_fault(now += gap, costs);
    fault_rate.end_fault(now += 5 * costs.move);
  }
  return fault_rate.is_sparse();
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

TEST_CASE("a cyclic scan keeps its resident part") {
  constexpr std::size_t kFrames = 100, kScanned = 150;
  Parts parts(kFrames);
  std::size_t read_before = 0;
  for (int pass = 0; pass < 5; ++pass) {
    read_before = parts.memory.read_bytes();
    for (PageIndex index = 0; index < kScanned; ++index) {
      Page& page = parts.pages[index];
      parts.policy.record_touch(page, parts.pages.address(page), Access::kWrite, kFrames, false);
      parts.write(index);
    }
  }
  // Least-recently-used would read all 150 pages, and the best possible is 50.
  CHECK(parts.memory.read_bytes() - read_before < 70 * Parts::kPage);
}

TEST_CASE("watching ends after half a minute without pressure") {
  Parts parts(4);
  parts.policy.record_pressure(100 * sys::kSecond);
  parts.policy.forget_old_pressure(129 * sys::kSecond);
  CHECK(parts.policy.is_watching());
  parts.policy.forget_old_pressure(131 * sys::kSecond);
  CHECK(!parts.policy.is_watching());
}

TEST_CASE("a thread keeps its pages while it faults, and for one turn afterwards") {
  constexpr sys::Nanoseconds kTurn = 10;
  LivelockGuard guard;
  const int first = 0, second = 0;
  guard.begin_fault(&first, 1, 0, kTurn);
  guard.begin_fault(&second, 2, 1000, kTurn);
  guard.end_fault(&first, 1000);
  guard.begin_fault(&second, 2, 1000 + kTurn, kTurn);
  CHECK((guard.protects(1) && !guard.protects(2)));
  guard.begin_fault(&second, 2, 1001 + kTurn, kTurn);
  CHECK((!guard.protects(1) && guard.protects(2)));
}

}  // namespace
}  // namespace ebbtide
