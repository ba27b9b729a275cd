#include <cstring>
#include <random>

#include "storage/shuffle.hpp"
#include "support/pager.hpp"

namespace ebbtide {
namespace {

constexpr std::size_t kWords = kPagerPage / 8, kPages = 70;
using Words = std::vector<std::uint64_t>;

// Seven kinds of contents, so that each meets each of the four methods.
Words contents_of(std::size_t page) {
  std::mt19937_64 random(page);
  Words words(kWords);
  for (std::size_t at = 0; at < kWords; ++at) {
    const std::array<std::uint64_t, 7> kinds{random(),
                                             at,
                                             page,
                                             at + 1 == kWords ? 1 : page,
                                             at < kWords / 2 ? random() : 0,
                                             at < kWords / 2 ? 0 : random(),
                                             at % 64 == 0 ? 0 : random()};
    words[at] = kinds[page % kinds.size()];
  }
  return words;
}

template <class Use>
Status with_page(Pager& pager, std::size_t page, Access access, Use use) {
  const PinRequest request{pager.pages(page, 1), access};
  EBBTIDE_TRY(pager.engine.pin({&request, 1}));
  use(bytes_at(request.range.start));
  pager.engine.unpin({&request, 1});
  return {};
}

struct Compressed {
  Compressed() {
    pager.engine.occupancy().occupy(pager.pages(0, kPages));
    for (std::size_t page = 0; page < kPages; ++page) {
      const auto fill = [&](void* to) { std::memcpy(to, contents_of(page).data(), kPagerPage); };
      REQUIRE(with_page(pager, page, Access::kWrite, fill).ok());
    }
    REQUIRE(pager.engine.offload(pager.pages(0, kPages)).ok());
  }

  // Every other page must be right.
  std::size_t refused_pages() {
    std::size_t refused = 0;
    for (std::size_t page = 0; page < kPages; ++page) {
      const Status status = with_page(pager, page, Access::kRead, [&](const void* found) {
        CHECK(std::memcmp(found, contents_of(page).data(), kPagerPage) == 0);
      });
      CHECK((status.ok() || status.failure == Failure::kChecksum));
      refused += status.ok() ? 0 : 1;
    }
    return refused;
  }

  Pager pager{16, {.splits = false, .compression = Compression::kAlways}};
};

TEST_CASE_FIXTURE(Compressed, "every kind of contents comes back from every encoding") {
  CHECK(pager.written_bytes() == kPages * kPagerPage);
  CHECK(pager.ledger.totals().compression_saved_bytes > 3 * kPages * kPagerPage / 7);
  CHECK(refused_pages() == 0);
  CHECK(pager.verdict() == "sound");
}

TEST_CASE_FIXTURE(Compressed, "a damaged compressed page is refused") {
  std::mt19937_64 random(1);
  for (int round = 0; round < 8; ++round) {
    for (std::size_t slot = 0; slot < kPages; ++slot) {
      // The chunks' sizes end a disk block.
      const std::size_t at = round % 2 == 0 ? random() % 256 : 4096 * (1 + random() % 2) - 8;
      const std::uint64_t junk = random() >> (random() % 64);
      REQUIRE(pwrite(fileno(pager.spill), &junk, 8, slot * kPagerPage + at) == 8);
    }
    CHECK(refused_pages() > kPages / 2);
  }
}

TEST_CASE("a shuffle groups the words' bytes, and can be undone") {
  std::array<std::byte, 512> plain{}, shuffled{}, restored{};
  std::mt19937 random(1);
  for (std::byte& each : plain) each = static_cast<std::byte>(random());
  shuffle_bytes(plain.data(), shuffled.data(), plain.size());
  for (std::size_t at = 0; at < plain.size(); ++at) {
    REQUIRE(shuffled[at % 8 * 64 + at / 8] == plain[at]);
  }
  unshuffle_bytes(shuffled.data(), restored.data(), plain.size());
  CHECK(restored == plain);
}

TEST_CASE("the disk's speed allows for transfers that overlap, and ignores small ones") {
  DiskSpeed speed;
  for (int other = 0; other < 3; ++other) speed.begin_transfer();
  for (int count = 0; count < 100; ++count) {
    speed.end_transfer(speed.begin_transfer(), kMiB, 4 * 2 * kMiB);
    speed.end_transfer(speed.begin_transfer(), 4 * kKiB, sys::kSecond);
  }
  CHECK(speed.nanoseconds_per_byte() == doctest::Approx(2));
}

}  // namespace
}  // namespace ebbtide
