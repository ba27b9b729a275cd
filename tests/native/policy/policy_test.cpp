#include "policy/fault_rate.hpp"
#include "policy/miss_burst.hpp"
#include "policy/run_length.hpp"
#include "policy/solo_trial.hpp"
#include "policy/store_rent.hpp"
#include "policy/store_share.hpp"
#include "policy/stride.hpp"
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

TEST_CASE("a stride is followed past the steps that were read ahead, and lost at a jump") {
  Stride stride;
  Address address = kGiB;
  for (int miss = 0; miss < 6; ++miss) {
    stride.record_miss(address -= (stride.depth() + 1) * 72000UL);
  }
  CHECK(stride.is_certain());
  CHECK(stride.ahead(3) == address - 3 * 72000UL);
  stride.record_miss(address + 8);
  CHECK(stride.depth() == 0);
}

TEST_CASE("runs grow only while all that go on side by side would fit") {
  CHECK(RunLength::growth(10, 1000) == 4);
  CHECK(RunLength::growth(400, 1000) == 1);
  CHECK(RunLength::growth(900, 1000) == 0);
  RunLength length;
  for (int miss = 0; miss < 1000; ++miss) length.record_miss(miss % 2 == 0, 20);
  CHECK(length.first(128) == 16);
  for (int miss = 0; miss < 1000; ++miss) length.record_miss(miss % 8 == 0, 20);
  CHECK(length.first(128) == 1);
}

TEST_CASE("the store's share follows what it saves") {
  constexpr std::size_t kMemory = 16 * kMiB;
  const auto settled_limit = [](int hits_in_ten, double saved_time) {
    StoreShare share;
    for (int miss = 0; miss < 4000; ++miss) {
      const StoreUse use{kMemory, share.limit(kMemory), 4 * kMemory};
      if (miss % 10 < hits_in_ten) {
        share.record_hit(64 * kKiB, saved_time, use);
      } else {
        share.record_disk_read(64 * kKiB, 100, use);
      }
    }
    return share.limit(kMemory);
  };
  CHECK(settled_limit(6, 80) == 13 * kMiB);
  // A store that saves nothing is emptied, and then tried again with the least share.
  CHECK(settled_limit(0, 80) <= 1 * kMiB);
  CHECK(settled_limit(10, -20) <= 1 * kMiB);
}

TEST_CASE("idle contents stay longer in the store if the disk is slower, or they take less room") {
  const auto seconds_until_due = [](double ratio, double nanoseconds_per_byte) {
    StoreRent rent;
    rent.start_anew(7 * sys::kSecond);
    int seconds = 0;
    while (seconds < 1000 && !rent.is_due({(7 + seconds) * sys::kSecond, 1'000'000'000, ratio,
                                           nanoseconds_per_byte})) {
      ++seconds;
    }
    return seconds;
  };
  CHECK(seconds_until_due(4, 0.5) == 4);
  CHECK(seconds_until_due(8, 0.5) == 8);
  CHECK(seconds_until_due(4, 8) == 64);
  CHECK(seconds_until_due(4, 0) == 1000);  // the disk has not been measured yet
}

TEST_CASE("a page is dense if it takes many of the recent misses") {
  const auto becomes_dense = [](std::uint32_t misses_apart, std::uint32_t touches_apart) {
    MissBurst burst;
    for (std::uint32_t miss = 0; miss < 1000 && !burst.is_dense(); ++miss) {
      burst.record_miss(miss * misses_apart, miss * touches_apart);
    }
    return burst.is_dense();
  };
  CHECK(becomes_dense(1, 0));
  CHECK(becomes_dense(6, 0));
  CHECK_FALSE(becomes_dense(100, 0));
  // The only split page has all the misses, while a gather reads the other pages whole.
  CHECK_FALSE(becomes_dense(1, 100));
}

TEST_CASE("a whole page counts as a step only if it lies on a known stride") {
  constexpr std::size_t kStep = 400'000;
  Stride stride{};
  stride.record_miss(kGiB);
  stride.record_miss(kGiB + kStep);
  CHECK_FALSE(stride.leads_to(kGiB + 2 * kStep));
  stride.record_miss(kGiB + 2 * kStep);
  CHECK(stride.leads_to(kGiB + 7 * kStep));
  CHECK_FALSE(stride.leads_to(kGiB + 7 * kStep + 8));
  CHECK_FALSE(stride.leads_to(kGiB + kStep));
}

// Threads that miss in turn, each miss taking 20 microseconds.
struct Misses {
  static constexpr std::size_t kCapacity = 10'000;

  void take(std::size_t count, std::size_t threads, sys::Nanoseconds work = 0) {
    for (std::size_t miss = 0; miss < count; ++miss) {
      now = {now.time + 20'000 + work, now.loads + 1, now.stalled + 20'000};
      trial.record_miss(&identities[miss % threads], now, kCapacity);
    }
  }

  SoloTrial trial;
  SoloTrial::Moment now{};
  std::array<char, 2> identities{};
};

TEST_CASE("a thread that thrashes alone is never put on trial") {
  Misses misses;
  for (int turnover = 0; turnover < 20; ++turnover) {
    misses.take(Misses::kCapacity, 1);
    CHECK(misses.trial.number() == 0);
  }
}

TEST_CASE("threads that mostly work are never put on trial") {
  Misses misses;
  for (int turnover = 0; turnover < 20; ++turnover) {
    misses.take(Misses::kCapacity, 2, 100'000);
    CHECK(misses.trial.number() == 0);
  }
}

TEST_CASE("a turn lasts while its thread loads, and a little longer") {
  Misses misses;
  misses.take(3 * Misses::kCapacity + 1, 2);
  REQUIRE(misses.trial.number() == 1);
  const sys::Nanoseconds began = misses.now.time;
  for (int part = 0; part < 100; ++part) {
    misses.take(Misses::kCapacity / 100, 1);
    CHECK_FALSE(misses.trial.is_turn_over(misses.now));
  }
  const sys::Nanoseconds loading = misses.now.time - began;
  while (!misses.trial.is_turn_over(misses.now)) misses.now.time += sys::kMillisecond;
  CHECK(misses.now.time - began > loading);
  CHECK(misses.now.time - began < 2 * loading);
  misses.trial.pass_turn(misses.now);
  CHECK(misses.trial.number() == 1);
  // The next thread needs little, so the trial has served its purpose.
  misses.take(10, 1);
  misses.trial.pass_turn(misses.now);
  CHECK(misses.trial.number() == 0);
}

TEST_CASE("threads that do not fit alone spend little of their time in trials") {
  Misses misses;
  int in_trial = 0;
  for (int turnover = 0; turnover < 400; ++turnover) {
    misses.take(Misses::kCapacity, 2);
    in_trial += misses.trial.number() != 0 ? 1 : 0;
  }
  CHECK(in_trial > 0);
  CHECK(in_trial < 20);
}

// How many of 256 pages that keep being read are marked for a split.
int count_splits(SparseAccess& access, PageIndex near = 0) {
  int splits = 0;
  for (int index = 0; index < 256; ++index) {
    Page page{};
    for (int read = 0; read < 2; ++read) access.record_page_read(page, near, false);
    splits += page.history.should_split ? 1 : 0;
  }
  return splits;
}

TEST_CASE("scattered misses make splits frequent, and streams through split pages make them rare") {
  SparseAccess access;
  const auto miss_often = [&](std::size_t subpages, double resident_share) {
    for (int miss = 0; miss < 100; ++miss) {
      access.record_subpage_read(0, {subpages, false, resident_share});
    }
  };
  miss_often(1, 0.01);
  CHECK(count_splits(access) == 256);
  SUBCASE("pages elsewhere are split no more often than before") {
    SparseAccess untaught;
    CHECK(count_splits(access, 1000) == count_splits(untaught));
  }
  SUBCASE("single misses in a full page") {
    miss_often(1, 0.7);
    CHECK(count_splits(access) == 256);
  }
  SUBCASE("a walk in short steps, which joins each page once") {
    Page page{};
    CHECK(SparseAccess::may_join_for_fine_walk(page));
    CHECK_FALSE(SparseAccess::may_join_for_fine_walk(page));
    CHECK(count_splits(access) == 256);
  }
  SUBCASE("long runs that fill a page") {
    miss_often(32, 0.5);
    CHECK(count_splits(access) == 1);
  }
  SUBCASE("joins ahead of a run") {
    for (int join = 0; join < 8; ++join) {
      Page page{};
      page.history.should_split = true;
      access.record_needless_split(page, 0);
    }
    CHECK(count_splits(access) == 1);
  }
}

}  // namespace
}  // namespace ebbtide
