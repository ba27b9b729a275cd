// Worked examples with known answers. The arena and region ones restate MindSpore's unit tests.
#include <doctest/doctest.h>

#include <array>
#include <map>
#include <set>
#include <vector>

#include "pool/pool.hpp"

namespace ebbtide {
namespace {

using Sizes = std::vector<std::size_t>;

constexpr Address kBase = kTiB;
constexpr std::size_t kUnit = 256 * kMiB;
constexpr std::size_t kHalf = kGiB / 2;
constexpr Region kCommon = Region::kCommon;
constexpr Region kPersistent = Region::kPersistent;

struct Streams final : PoolOwner {
  bool completed(StreamPoint point) override { return point.ticket <= reached[point.stream]; }
  bool drained(StreamId stream) override { return !busy.contains(stream); }
  void released(const Block& block) override { released_starts.push_back(block.range.start); }

  std::map<StreamId, std::uint64_t> reached;
  std::set<StreamId> busy;
  std::vector<Address> released_starts;
};

struct Fixture {
  explicit Fixture(std::size_t space, std::size_t unit, std::size_t granule)
      : pool(
            {.space = {kBase, space}, .growth_unit = unit, .granule = granule, .owner = &streams}) {
  }

  Address take(const Request& request) {
    const std::optional<Block> block = pool.allocate(request);
    REQUIRE(block);
    require_sound();
    return block->range.start;
  }
  Address take(std::size_t size, Region region = kCommon, StreamId stream = 0) {
    return take({.size = size, .region = region, .stream = stream});
  }

  // Frees the block, and returns the sizes of the free ranges in its stream and region.
  Sizes drop(Address start) {
    const std::optional<Block> block = pool.free(start);
    REQUIRE(block);
    require_sound();
    return idle(block->region, block->stream);
  }

  Sizes idle(Region region = kCommon, StreamId stream = 0) const {
    Sizes sizes;
    pool.for_each_free_range([&](const Extent& extent) {
      if (extent.region == region && extent.stream == stream) sizes.push_back(extent.range.size);
    });
    return sizes;
  }

  Sizes slabs(Region region = kCommon) const {
    Sizes sizes;
    pool.for_each_slab([&](const Extent& slab) {
      if (slab.region == region) sizes.push_back(slab.range.size);
    });
    return sizes;
  }

  void use(Address start, StreamPoint until) {
    REQUIRE(pool.record_use(start, until) == PoolOutcome::kDone);
  }

  void require_sound() const {
    if (const char* broken = pool.check()) FAIL(doctest::String(broken));
  }

  Streams streams;
  Pool pool;
};

struct Arena : Fixture {
  Arena() : Fixture(kTiB, kUnit, 64) {}
};

struct Device : Fixture {
  Device() : Fixture(10 * kGiB, kGiB, 512) {}
};

TEST_SUITE_BEGIN("pool");

// MindSpore takes a slab at construction. Here the first request does, so construction cannot fail.
TEST_CASE_FIXTURE(Arena, "the first slab is one growth unit, taken on demand") {
  CHECK(slabs().empty());
  CHECK(pool.stats().metadata_bytes == 0);
  require_sound();
  const Address a = take(1024);
  CHECK(slabs() == Sizes{kUnit});
  CHECK(idle() == Sizes{kUnit - 1024});
  drop(a);
  take(32);
  CHECK(idle() == Sizes{kUnit - 64});
}

TEST_CASE_FIXTURE(Arena, "null, foreign, interior and repeated frees change nothing") {
  CHECK_FALSE(pool.free(kBase));
  const Address a = take(1024);
  for (const Address other : {Address{0}, Address{4096}, a + 64, a + 1024}) {
    CHECK_FALSE(pool.free(other));
    CHECK_FALSE(pool.find(other));
  }
  CHECK(drop(a) == Sizes{kUnit});
  CHECK_FALSE(pool.free(a));
  CHECK(idle() == Sizes{kUnit});
  CHECK(take(1024) == a);
  CHECK(take(1024) == a + 1024);
}

TEST_CASE_FIXTURE(Arena, "two blocks merge back in either order") {
  const Address a = take(1024);
  const Address b = take(1024);
  CHECK(idle() == Sizes{kUnit - 2048});
  SUBCASE("b, a") {
    CHECK(drop(b) == Sizes{kUnit - 1024});
    CHECK(drop(a) == Sizes{kUnit});
  }
  SUBCASE("a, b") {
    CHECK(drop(a) == Sizes{1024, kUnit - 2048});
    CHECK(drop(b) == Sizes{kUnit});
  }
}

TEST_CASE_FIXTURE(Arena, "three blocks merge back in any order") {
  const Address a = take(1024);
  const Address b = take(64);
  const Address c = take(10240);
  const std::size_t tail = kUnit - 11328;
  CHECK(idle() == Sizes{tail});
  SUBCASE("c, b, a") {
    CHECK(drop(c) == Sizes{kUnit - 1088});
    CHECK(drop(b) == Sizes{kUnit - 1024});
    CHECK(drop(a) == Sizes{kUnit});
  }
  SUBCASE("b, a, c") {
    CHECK(drop(b) == Sizes{64, tail});
    CHECK(drop(a) == Sizes{1088, tail});
    CHECK(drop(c) == Sizes{kUnit});
  }
  SUBCASE("a, b, c") {
    CHECK(drop(a) == Sizes{1024, tail});
    CHECK(drop(b) == Sizes{1088, tail});
    CHECK(drop(c) == Sizes{kUnit});
  }
  SUBCASE("a hole is preferred to the tail") {
    drop(a);
    CHECK(take(64) == a);
    CHECK(idle() == Sizes{960, tail});
  }
}

TEST_CASE_FIXTURE(Arena, "a merged hole is reused exactly") {
  const Address a = take(4096);
  const Address b = take(64);
  take(10240);
  CHECK(drop(a) == Sizes{4096, kUnit - 14400});
  CHECK(drop(b) == Sizes{4160, kUnit - 14400});
  CHECK(take(4160) == a);
  CHECK(idle() == Sizes{kUnit - 14400});
}

// MindSpore prefers the one freed first, which makes addresses drift from step to step.
TEST_CASE_FIXTURE(Arena, "among equal holes the lowest wins") {
  for (int count = 0; count < 6; ++count) take(1024);
  for (const Address hole : {kBase + 4096, kBase, kBase + 2048}) drop(hole);
  for (const Address hole : {kBase, kBase + 2048, kBase + 4096}) CHECK(take(1024) == hole);
}

TEST_CASE_FIXTURE(Arena, "reference counts add up and never go negative") {
  const Address a = take(1024);
  CHECK(pool.references(a) == 0U);
  CHECK(pool.set_references(a, 1) == 1U);
  CHECK(pool.references(a) == 1U);
  CHECK(pool.add_references(a, 1) == 2U);
  CHECK(pool.add_references(a, 1) == 3U);
  CHECK(pool.subtract_references(a, 1) == 2U);
  CHECK_FALSE(pool.subtract_references(a, 3));
  CHECK_FALSE(pool.add_references(a, UINT32_MAX));
  CHECK(pool.subtract_references(a, 2) == 0U);
  CHECK(pool.set_references(a, 7) == 7U);
  drop(a);
  CHECK_FALSE(pool.references(a));
  CHECK_FALSE(pool.set_references(a, 1));
  CHECK(pool.references(take(1024)) == 0U);
}

TEST_CASE_FIXTURE(Arena, "an empty request keeps later blocks aligned and distinct") {
  CHECK(take(0) == kBase);
  CHECK(take(0) == kBase + 64);
  CHECK(take(1) == kBase + 128);
}

TEST_CASE_FIXTURE(Arena, "impossible requests fail and do not wrap") {
  const Address a = take(64);
  for (const std::size_t size : {SIZE_MAX, SIZE_MAX - 62, SIZE_MAX - 63, kTiB + 1, kTiB}) {
    CHECK_FALSE(pool.allocate({size}));
    CHECK_FALSE(pool.resize(a, size));
  }
  CHECK_FALSE(pool.allocate({.size = 64, .alignment = std::size_t{1} << 63}));
  CHECK_FALSE(pool.allocate({.size = 64, .alignment = 96}));
  CHECK_FALSE(pool.allocate({.size = 64, .stream = kMaxStreams}));
  CHECK(pool.record_use(a, {kMaxStreams, 1}) == PoolOutcome::kInvalidArgument);
  CHECK(idle() == Sizes{kUnit - 64});
}

TEST_CASE("a space may be empty, ragged, or reach either end of the addresses") {
  CHECK_FALSE(Pool({.space = {}}).allocate({0}));
  CHECK_FALSE(Pool({.space = {SIZE_MAX - 10, 1000}}).allocate({0}));

  Pool ragged({.space = {1, 190}});
  CHECK_FALSE(ragged.allocate({65}));
  CHECK(ragged.allocate({64}).value().range.start == 64);

  Pool everything({.space = {0, SIZE_MAX}, .growth_unit = 3 * kTiB});
  CHECK(everything.allocate({SIZE_MAX - 63}).value().range.start == 0);
  CHECK_FALSE(everything.allocate({0}));
  CHECK(everything.free(0));
  CHECK(everything.check() == nullptr);
}

TEST_CASE_FIXTURE(Arena, "the gap before an aligned block stays usable") {
  take(64);
  const Address aligned = take({.size = 4096, .alignment = 2 * kMiB});
  CHECK(aligned == kBase + 2 * kMiB);
  CHECK(take(64) == kBase + 64);
}

TEST_CASE_FIXTURE(Arena, "a block is resized into the free range above it and no further") {
  const Address a = take({.size = 1024, .tag = 7});
  const Address b = take(1024);
  const Address c = take(1024);
  CHECK_FALSE(pool.resize(a, 1025));
  drop(b);
  CHECK(pool.resize(a, 2000).value().range.size == 2048);
  CHECK(pool.resize(a, 0).value().tag == 7);
  CHECK(idle() == Sizes{1984, kUnit - 3072});
  CHECK_FALSE(pool.resize(c, kUnit));
  CHECK_FALSE(pool.resize(b, 64));
  require_sound();
}

TEST_CASE_FIXTURE(Device, "each region grows by its own slabs, which never merge") {
  const Address p1 = take(kHalf, kPersistent);
  const Address c1 = take(kHalf);
  CHECK(p1 == kBase);
  CHECK(c1 == kBase + kGiB);
  // MindSpore makes this a persistent request that lands in a common slab, for want of its
  // "recycle" flag. Here the region asked for is always the one that grows.
  take(kGiB);
  const Address p2 = take(kGiB, kPersistent);
  CHECK(slabs(kPersistent).size() == 2);
  const Address p3 = take(kHalf, kPersistent);
  CHECK(idle(kPersistent).empty());
  CHECK(drop(p1) == Sizes{kHalf});
  CHECK(drop(p3) == Sizes{kGiB});
  take(kHalf);
  CHECK(idle().empty());
  CHECK(drop(p2) == Sizes{kGiB, kGiB});
  take(kGiB);
  CHECK(slabs().size() == 3);
  CHECK(drop(c1) == Sizes{kHalf});
}

TEST_CASE_FIXTURE(Device, "a region borrows once the space is gone") {
  const Address persistent = take(kHalf, kPersistent);
  for (int count = 0; count < 9; ++count) take(kGiB);
  SUBCASE("from a slab in use") {
    CHECK(take(kHalf) == persistent + kHalf);
    CHECK(pool.find(persistent + kHalf).value().region == kPersistent);
    CHECK_FALSE(pool.allocate({kHalf}));
  }
  SUBCASE("a whole idle slab, which here also changes region") {
    drop(persistent);
    CHECK(take(kGiB) == persistent);
    CHECK(slabs(kPersistent).empty());
  }
}

TEST_CASE_FIXTURE(Device, "streams do not share free ranges") {
  const Address on_0 = take(kHalf, kPersistent, 0);
  const Address on_1 = take(kHalf, kPersistent, 1);
  CHECK(idle(kPersistent, 0) == Sizes{kHalf});
  CHECK(idle(kPersistent, 1) == Sizes{kHalf});
  drop(on_0);
  const Address large = take(kGiB, kPersistent, 1);
  CHECK(large != on_0);
  CHECK(drop(large) == Sizes{kHalf, kGiB});
  CHECK(drop(on_1) == Sizes{kGiB, kGiB});
}

TEST_CASE_FIXTURE(Device, "idle slabs merge and pass to another stream once theirs is drained") {
  for (int count = 0; count < 10; ++count) take(kGiB);
  drop(kBase + 3 * kGiB);
  drop(kBase + 4 * kGiB);
  streams.busy = {0};
  CHECK_FALSE(pool.allocate({.size = 2 * kGiB, .stream = 1}));
  streams.busy = {};
  CHECK(take(2 * kGiB, kCommon, 1) == kBase + 3 * kGiB);
}

TEST_CASE_FIXTURE(Device, "a slab is whole units, or the exact size if those do not fit") {
  take(8 * kGiB + 1);
  pool.set_growth_unit(kCommon, 3 * kGiB);
  take(kGiB - 512);
  take(1);
  CHECK(slabs() == Sizes{9 * kGiB, 512});
  CHECK(pool.growth_unit(kCommon) == 3 * kGiB);
  CHECK(pool.growth_unit(kPersistent) == kGiB);
}

TEST_CASE_FIXTURE(Device, "a growth unit of zero takes all the space") {
  pool.set_growth_unit(kCommon, 0);
  take(1);
  CHECK(slabs() == Sizes{10 * kGiB});
}

TEST_CASE_FIXTURE(Device, "a use that ends before the free holds nothing") {
  const Address a = take(kHalf);
  use(a, {1, 1});
  CHECK(pool.find(a).value().has_pending_uses);
  pool.order_after(0, {1, 1});
  CHECK_FALSE(pool.free(a).value().has_pending_uses);
  CHECK(idle() == Sizes{kGiB});
  CHECK(streams.released_starts.empty());
}

// MindSpore still finds a held block by address. Here it is dead, so a second free is caught.
TEST_CASE_FIXTURE(Device, "a held block waits for its own stream to be ordered after the use") {
  const Address a = take(kHalf, kCommon, 1);
  use(a, {0, 1});
  CHECK(pool.free(a).value().has_pending_uses);
  CHECK_FALSE(pool.free(a));
  CHECK(pool.record_use(a, {0, 2}) == PoolOutcome::kUnknownBlock);
  pool.order_after(2, {0, 1});
  CHECK(pool.stats().held_bytes == kHalf);
  pool.order_after(1, {0, 1});
  CHECK(pool.stats().held_bytes == 0);
  CHECK(streams.released_starts == std::vector{a});
}

TEST_CASE_FIXTURE(Device, "completed uses are noticed before the pool grows") {
  const Address a = take(kGiB);
  use(a, {1, 5});
  use(a, {2, 5});
  drop(a);
  streams.reached[1] = 5;
  CHECK(take(kGiB) != a);
  streams.reached[2] = 5;
  CHECK(take(kGiB) == a);
  CHECK(streams.released_starts == std::vector{a});
}

TEST_CASE_FIXTURE(Device, "tickets keep all 64 bits") {
  const std::uint64_t late = (std::uint64_t{1} << 32) + 1;
  const Address a = take(kHalf);
  use(a, {1, late});
  drop(a);
  pool.complete({1, late - 1});
  CHECK(pool.stats().held_bytes == kHalf);
  pool.complete({1, late});
  CHECK(pool.stats().held_bytes == 0);
}

TEST_CASE_FIXTURE(Device, "group members are adjacent, aligned, distinct and freed alone") {
  const std::array<Request, 4> members{{{100}, {0}, {513}, {.size = 1, .alignment = 4096}}};
  std::array<Block, 4> blocks;
  REQUIRE(pool.allocate_group(members, blocks));
  Sizes offsets;
  for (const Block& block : blocks) offsets.push_back(block.range.start - kBase);
  CHECK(offsets == Sizes{0, 512, 1024, 4096});
  CHECK(drop(blocks[2].range.start) == Sizes{3072, kGiB - 4608});
}

TEST_CASE_FIXTURE(Device, "an empty, mixed or overflowing group places nothing") {
  std::array<Block, 2> blocks;
  const auto place = [&](Request a, Request b) {
    return pool.allocate_group(std::array{a, b}, blocks);
  };
  CHECK_FALSE(pool.allocate_group({}, {}));
  CHECK_FALSE(pool.allocate_group(std::array{Request{1}}, blocks));
  CHECK_FALSE(place({1}, {.size = 1, .stream = 1}));
  CHECK_FALSE(place({SIZE_MAX / 2 + 1}, {SIZE_MAX / 2 + 1}));
  CHECK_FALSE(place({6 * kGiB}, {6 * kGiB}));
  CHECK(pool.stats().total_bytes == 0);
}

TEST_CASE_FIXTURE(Device, "a group borrows from a persistent slab above the common ones") {
  take(9 * kGiB);
  const Address persistent = take(kHalf, kPersistent);
  std::array<Block, 2> blocks;
  REQUIRE(pool.allocate_group(std::array{Request{512}, Request{512}}, blocks));
  CHECK(blocks[0].range.start == persistent + kHalf);
  drop(blocks[0].range.start);
  CHECK(drop(blocks[1].range.start) == Sizes{kHalf});
}

TEST_CASE_FIXTURE(Arena, "a partial free is validated before anything changes") {
  const Address a = take({.size = 4096, .tag = 3});
  const Range good{a + 1024, 100};
  for (const Range bad :
       {Range{a, 64}, Range{a + 1088, 64}, Range{a + 2049, 64}, Range{a + 2048, 0},
        Range{a + 4032, 65}, Range{a + 4096, 64}, Range{a + 2048, SIZE_MAX}}) {
    CHECK(pool.free_except(a, std::array{good, bad}) == PoolOutcome::kInvalidArgument);
    CHECK(pool.find(a).value().range.size == 4096);
  }
  CHECK(pool.free_except(a + 64, {}) == PoolOutcome::kUnknownBlock);
  CHECK(pool.free_except(a, std::array{good, Range{a + 4032, 64}}) == PoolOutcome::kDone);
  CHECK(idle() == Sizes{1024, 2880, kUnit - 4096});
  CHECK(pool.find(good.start).value().tag == 3);
  CHECK_FALSE(pool.find(a));
}

TEST_CASE_FIXTURE(Device, "peaks are of one moment, and absolute after a reset") {
  drop(take(2 * kGiB, kPersistent));
  const Address a = take(kGiB);
  CHECK(pool.stats().peak_used_bytes == 2 * kGiB);
  CHECK(pool.release_idle_slabs() == 2 * kGiB);
  CHECK(pool.stats().peak_total_bytes == 3 * kGiB);
  pool.reset_peaks();
  CHECK(pool.stats().peak_used_bytes == kGiB);
  CHECK(pool.stats().peak_total_bytes == kGiB);
  use(a, {1, 1});
  drop(a);
  take(kHalf);
  CHECK(pool.stats().peak_used_bytes == kGiB);
  CHECK(pool.stats().peak_busy_bytes == kGiB + kHalf);
}

TEST_SUITE_END();

}  // namespace
}  // namespace ebbtide
