#include "prediction/prediction.hpp"

#include <doctest/doctest.h>

#include <thread>
#include <vector>

namespace ebbtide {
namespace {

constexpr std::size_t kPage = 2 * kMiB;
constexpr Range kSpace{kTiB, kGiB};
constexpr Address page(std::size_t number) { return kSpace.start + number * kPage; }
constexpr std::uint64_t kHalfway = std::uint64_t{1} << 63;

std::vector<Address> upcoming(Follower& follower) {
  std::vector<Address> pages;
  follower.look_ahead(100, [&](Address address, bool is_freed) {
    pages.push_back(address + (is_freed ? 1 : 0));
    return pages.size() < 5;
  });
  return pages;
}

TEST_CASE("a journal keeps each thread's events in order, and counts those it has no room for") {
  constexpr std::size_t kThreads = 3, kEach = 40'000;
  Journal journal;
  REQUIRE(journal.open_private().ok());
  std::atomic<std::size_t> running{kThreads};
  std::vector<std::thread> threads;
  for (std::size_t thread = 0; thread < kThreads; ++thread) {
    threads.emplace_back([&, thread] {
      for (std::size_t count = 1; count <= kEach; ++count) {
        journal.record(EventKind::kFree, {thread, count});
      }
      --running;
    });
  }
  std::vector<Event> events(1000);
  std::array<std::size_t, kThreads> last{};
  std::size_t received = 0, disorders = 0;
  while (running != 0 || journal.unread() != 0) {
    for (const Event& event : std::span(events).first(journal.drain(events))) {
      disorders += std::exchange(last.at(event.address), event.size) >= event.size;
      ++received;
    }
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(disorders == 0);
  CHECK(received + journal.lost_events() == kThreads * kEach);
}

TEST_CASE("a plan names blocks by their ticks, wherever they land and whatever their size") {
  Follower follower;
  REQUIRE(follower.open(kSpace, kPage));
  const std::vector<std::uint32_t> first_uses{0, 2};
  const std::vector<PlannedUse> uses{
      {0, 0, 0}, {page(90), PlannedUse::kLongLived, 0}, {0, 1, 0}, {kHalfway, 0, 0}, {0, 0, 1}};
  follower.follow({0, first_uses, uses});

  follower.tick({page(10), 2 * kPage});
  CHECK(upcoming(follower) ==
        std::vector{page(10), page(90), page(11), page(10) + 1, page(11) + 1});
  CHECK(follower.touched(page(90) + 5, true));  // out of order
  CHECK(upcoming(follower)[1] == page(11));
  CHECK_FALSE(follower.touched(page(50), true));

  follower.tick({page(20), kPage});
  follower.tick({page(30), 4 * kPage});
  CHECK(upcoming(follower) ==
        std::vector{page(30), page(90), page(32), page(30) + 1, page(31) + 1});
}

TEST_CASE("a plan loses trust when it stops coming true, and wins it back") {
  Follower follower;
  REQUIRE(follower.open(kSpace, kPage));
  const std::vector<std::uint32_t> first_uses{0};
  const std::vector<PlannedUse> uses{{page(1), PlannedUse::kLongLived, 0}};
  follower.follow({0, first_uses, uses});
  const auto run = [&](Address address) {
    for (int period = 0; period < 50; ++period) {
      follower.tick({page(9), kPage});
      follower.touched(address, true);
    }
    return follower.is_trusted();
  };
  CHECK(run(page(1)));
  CHECK_FALSE(run(page(2)));
  CHECK(run(page(1)));
  CHECK(follower.guides_read_ahead());

  SUBCASE("unless it was declared, and then it only ranks victims") {
    follower.set_declared(true);
    CHECK(run(page(2)));
    CHECK_FALSE(follower.guides_read_ahead());
  }
}

}  // namespace
}  // namespace ebbtide
