#include "platform/checksum.hpp"

#include <doctest/doctest.h>

#include <algorithm>
#include <random>
#include <vector>

namespace ebbtide {
namespace {

std::vector<std::byte> noise(std::size_t blocks) {
  std::mt19937 random(blocks);
  std::vector<std::byte> data(blocks * kChecksumBlock);
  std::ranges::generate(data, [&] { return static_cast<std::byte>(random()); });
  return data;
}

TEST_CASE("the processor's checksum is the portable one, and the parts' add up to the whole's") {
  for (const std::size_t blocks : {1, 3, 4, 9, 16, 23}) {
    const std::vector<std::byte> data = noise(blocks);
    const std::uint32_t whole = checksum(data.data(), data.size());
    CHECK(whole == portable_checksum(data.data(), data.size()));
    const std::size_t cut = blocks / 2 * kChecksumBlock;
    CHECK(whole == checksum(data.data(), cut) + checksum(&data[cut], data.size() - cut, cut));
  }
}

TEST_CASE("a flipped bit or two swapped blocks change the checksum") {
  std::vector<std::byte> data = noise(8);
  const std::uint32_t intact = checksum(data.data(), data.size());
  for (std::size_t at = 0; at < data.size(); at += 509) {
    data[at] ^= std::byte{1} << (at % 8);
    CHECK(checksum(data.data(), data.size()) != intact);
    data[at] ^= std::byte{1} << (at % 8);
  }
  std::swap_ranges(data.begin(), data.begin() + kChecksumBlock, data.begin() + kChecksumBlock);
  CHECK(checksum(data.data(), data.size()) != intact);
}

}  // namespace
}  // namespace ebbtide
