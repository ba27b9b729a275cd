#include <sys/wait.h>

#include <random>

#include "support/pager.hpp"

namespace ebbtide {
namespace {

const bool kCannotSplit = 16 * sys::page_size() > kPagerPage;
constexpr std::size_t kWord = sizeof(std::uint64_t);

// Every page has been written and split. A third of the subpages are noise, a third compress, and
// a third repeat a word.
struct SplitBlock {
  SplitBlock(std::size_t frames, std::size_t pages, PagerOptions options)
      : pager(frames, with_splits(options)), block(pager.pages(0, pages)) {
    pager.engine.occupancy().occupy(block);
    std::mt19937_64 random(0);
    model.resize(block.size / kWord);
    for (std::size_t index = 0; index < model.size(); ++index) {
      const std::size_t subpage = index * kWord / sys::page_size();
      model[index] = std::array{random(), index % 100, subpage}[subpage / 3 % 3];
    }
    // One eviction in three splits.
    for (std::size_t page = 0; page < pages; ++page) {
      const PinRequest request{pager.pages(page, 1), Access::kWrite};
      do {
        REQUIRE(pager.engine.pin({&request, 1}).ok());
        std::memcpy(bytes_at(request.range.start), &word_at(request.range.start), kPagerPage);
        pager.engine.unpin({&request, 1});
        REQUIRE(pager.engine.offload(request.range).ok());
      } while (pager.engine.resident_bytes(request.range) == 0);
    }
  }
  static PagerOptions with_splits(PagerOptions options) {
    options.splits_regardless = true;
    return options;
  }

  std::uint64_t& word_at(Address address) { return model[(address - block.start) / kWord]; }
  bool holds(Address address) { return toucher.holds(address, word_at(address)); }
  bool write(Address address, std::uint64_t word) {
    return toucher.write(address, word_at(address) = word).ok();
  }
  bool holds_all() {
    bool right = true;
    for (Address page = block.start; page < block.end(); page += kPagerPage) {
      const PinRequest request{{page, kPagerPage}, Access::kRead};
      if (!pager.engine.pin({&request, 1}).ok()) return false;
      right = right && std::memcmp(bytes_at(page), &word_at(page), kPagerPage) == 0;
      pager.engine.unpin({&request, 1});
    }
    return right;
  }
  bool scatter(int steps, std::mt19937_64& random) {
    bool right = true;
    for (int step = 0; step < steps; ++step) {
      const Address address = block.start + random() % model.size() * kWord;
      right = (random() % 3 == 0 ? write(address, random()) : holds(address)) && right;
      if (step % 64 == 0) pager.engine.do_background_work();
    }
    return right;
  }
  std::int64_t faults() const { return pager.ledger.totals().faults; }

  Pager pager;
  Toucher toucher{pager};
  Range block;
  std::vector<std::uint64_t> model;
};

TEST_CASE("scattered writes survive every home, and the budget holds" *
          doctest::skip(kCannotSplit)) {
  PagerOptions options{.max_mapped_subpages = 4096};
  SUBCASE("on the disk") {
    options.uses_direct_io = true;
    options.method = each_method();
  }
  SUBCASE("in the store") {
    options.compression = Compression::kAlways;
    options.method = each_method();
  }
  SplitBlock split(20, 100, options);
  std::mt19937_64 random(1);
  for (int round = 0; round < 4; ++round) {
    CHECK(split.scatter(500, random));
    CHECK(split.pager.verdict() == "sound");
    CHECK(split.pager.engine.stats().frame_bytes <= 20 * kPagerPage);
  }
  CHECK(split.holds_all());
  split.pager.engine.occupancy().release(split.block);
  CHECK(split.pager.engine.stats().spare_bytes == split.pager.engine.stats().frame_bytes);
  CHECK(split.pager.ledger.totals().slots.claimed == 0);
}

TEST_CASE("subpages are not limited by the count of mappings" * doctest::skip(kCannotSplit)) {
  const SubpageMethod method = each_method();
  SplitBlock split(128, 40, {.method = method, .max_mapped_subpages = 100});
  split.pager.engine.limit_mappings(500);
  std::mt19937_64 random(1);
  for (int pass = 0; pass < 2; ++pass) {
    const std::int64_t before = split.faults();
    random.seed(1);
    for (int step = 0; step < 1000; ++step) {
      const std::size_t subpage = random() % (split.block.size / sys::page_size());
      REQUIRE(split.holds(split.block.start + subpage * sys::page_size() + sys::page_size() / 2));
    }
    const bool is_limited = split.pager.backend.subpages().method() == SubpageMethod::kMappings;
    if (pass == 1) CHECK((split.faults() != before) == is_limited);
  }
  CHECK(split.pager.engine.mappings() <= 500);
  split.pager.engine.limit_mappings(40);
  split.pager.engine.do_background_work();
  CHECK(split.pager.engine.mappings() <= 80);
  CHECK(split.holds_all());
}

TEST_CASE("a walk down a column is read ahead" * doctest::skip(kCannotSplit)) {
  SplitBlock split(128, 100,
                   {.method = each_method(), .max_mapped_subpages = 4096, .uses_direct_io = true});
  const std::int64_t before = split.faults();
  const std::size_t read_before = split.pager.read_bytes(), stride = kPagerPage / 2 + 24;
  std::size_t rows = 0;
  for (Address at = split.block.start + 1024; at < split.block.end(); at += stride, ++rows) {
    REQUIRE(split.holds(at));
  }
  CHECK(split.faults() - before < rows / 8);
  CHECK(split.pager.read_bytes() - read_before <= 2 * rows * sys::page_size());
}

TEST_CASE("subpages that keep coming back stay in memory" * doctest::skip(kCannotSplit)) {
  constexpr std::size_t kHot = 16;
  constexpr int kSteps = 6000;
  SplitBlock split(20, 150, {.method = each_method(), .max_mapped_subpages = 4096});
  std::mt19937_64 random(1);
  const auto any_subpage = [&] {
    return split.block.start + random() % (split.block.size / sys::page_size()) * sys::page_size() +
           1024;
  };
  std::array<Address, kHot> hot{};
  std::ranges::generate(hot, any_subpage);
  std::int64_t hot_misses = 0;
  for (int step = 0; step < kSteps; ++step) {
    REQUIRE(split.holds(any_subpage()));
    const std::int64_t before = split.faults();
    REQUIRE(split.holds(hot[random() % kHot]));
    hot_misses += split.faults() - before;
  }
  // In the order of arrival alone, each would miss once in every turn of the memory.
  const std::size_t turns = kSteps / (split.pager.engine.stats().frame_bytes / sys::page_size());
  CHECK(hot_misses < kHot * turns * 2 / 3);
}

TEST_CASE("a freed page that is in use again is not read" * doctest::skip(kCannotSplit)) {
  SplitBlock split(20, 10, {.method = each_method()});
  const Address kept = split.block.start + kPagerPage / 2 + 1024;
  REQUIRE(split.write(kept, 1));
  split.pager.engine.occupancy().release(split.block);
  split.pager.engine.occupancy().occupy(split.block);
  const std::size_t before = split.pager.moved_bytes();
  REQUIRE(split.write(kept, 2));  // the engine does not see this
  for (Address page = split.block.start; page < split.block.end(); page += kPagerPage) {
    REQUIRE(split.write(page + 1024, page));
  }
  CHECK(split.pager.moved_bytes() == before);
  CHECK(split.holds(kept));
}

TEST_CASE("part of an evicted page is zeroed without a read" * doctest::skip(kCannotSplit)) {
  SplitBlock split(20, 10, {.method = each_method()});
  std::mt19937_64 random(1);
  for (const bool is_split : {true, false}) {
    if (is_split) {
      REQUIRE(split.scatter(50, random));
    } else {
      REQUIRE(split.pager.engine.offload(split.block).ok());
    }
    const std::size_t before = split.pager.read_bytes();
    for (Address page = split.block.start; page < split.block.end(); page += kPagerPage) {
      const Range part{page + random() % 8 * sys::page_size(),
                       (1 + random() % 8) * sys::page_size()};
      REQUIRE(split.pager.engine.zero(part).ok());
      std::fill_n(&split.word_at(part.start), part.size / kWord, 0);
    }
    CHECK(split.pager.read_bytes() == before);
    CHECK(split.holds_all());
    REQUIRE(split.pager.engine.offload(split.block).ok());
    CHECK(split.holds_all());
  }
}

TEST_CASE("any bytes of a split page are zeroed without joining it" * doctest::skip(kCannotSplit)) {
  SplitBlock split(20, 10, {.method = each_method()});
  std::mt19937_64 random(1);
  const std::size_t before = split.pager.read_bytes();
  for (Address page = split.block.start; page < split.block.end(); page += kPagerPage) {
    const Range part{page + random() % 4000 * kWord, (1 + random() % 3000) * kWord};
    REQUIRE(split.pager.engine.zero(part).ok());
    std::fill_n(&split.word_at(part.start), part.size / kWord, 0);
  }
  CHECK(split.pager.read_bytes() - before < split.block.size / 3);
  CHECK(split.holds_all());
}

TEST_CASE("both sides of a fork go on in subpages, each with its own contents" *
          doctest::skip(kCannotSplit)) {
  SplitBlock split(64, 60, {.method = each_method(), .compression = Compression::kAlways});
  std::mt19937_64 random(1);
  REQUIRE(split.scatter(500, random));
  REQUIRE(split.pager.engine.before_fork(0).ok());
  const pid_t child = fork();
  if (child == 0) {
    split.pager.engine.after_fork_in_child();
    random.seed(2);
    bool right = true;
    for (int round = 0; round < 6; ++round) {
      right = right && split.scatter(100, random);
      split.pager.engine.offload_all();
    }
    _exit(right && split.holds_all() && split.pager.verdict() == "sound" ? 0 : 1);
  }
  split.pager.engine.after_fork_in_parent();
  int status = -1;
  waitpid(child, &status, 0);
  CHECK(status == 0);
  CHECK(split.scatter(500, random));
  CHECK(split.holds_all());
  CHECK(split.pager.verdict() == "sound");
}

TEST_CASE("a descriptor that is closed behind the engine's back shows no zeros" *
          doctest::skip(kCannotSplit)) {
  SplitBlock split(20, 4, {.method = each_method()});
  const int number = split.pager.backend.subpages().descriptor().number();
  if (number < 0) return;
  std::FILE* other = std::tmpfile();
  REQUIRE(dup2(fileno(other), number) == number);
  std::uint64_t word = 0;
  CHECK(!split.toucher.read(split.block.start + 1024, word).ok());
  CHECK(lseek(number, 0, SEEK_END) == 0);
  std::fclose(other);
}

}  // namespace
}  // namespace ebbtide
