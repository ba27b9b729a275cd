// Regroups 8-byte words by byte: all their first bytes, then all their second ones, and so on.
// Neighbouring numbers mostly share their high bytes, so an array compresses better that way.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

namespace ebbtide {
namespace shuffle_detail {

// Two 8-by-8 blocks of bytes side by side, with one row in each vector.
using Pair = std::uint64_t __attribute__((vector_size(16)));
using Blocks = std::array<Pair, 8>;

template <int kDistance, std::uint64_t kMask>
inline void swap_across(Blocks& rows) {
#pragma GCC unroll 8
  for (int row = 0; row < 8; ++row) {
    if ((row & kDistance) != 0) continue;
    const Pair differences = ((rows[row] >> 8 * kDistance) ^ rows[row + kDistance]) & kMask;
    rows[row] ^= differences << 8 * kDistance;
    rows[row + kDistance] ^= differences;
  }
}

inline void transpose(Blocks& rows) {
  swap_across<1, 0x00FF'00FF'00FF'00FF>(rows);
  swap_across<2, 0x0000'FFFF'0000'FFFF>(rows);
  swap_across<4, 0x0000'0000'FFFF'FFFF>(rows);
}

inline std::uint64_t word_at(const std::byte* at) {
  std::uint64_t word = 0;
  std::memcpy(&word, at, sizeof word);
  return word;
}

}  // namespace shuffle_detail

// For both, `size` is a multiple of 128, and the two buffers do not overlap.
inline void shuffle_bytes(const std::byte* from, std::byte* to, std::size_t size) {
  using namespace shuffle_detail;
  for (std::size_t at = 0; at < size; at += sizeof(Blocks)) {
    Blocks rows;
#pragma GCC unroll 8
    for (std::size_t row = 0; row < 8; ++row) {
      rows[row] = Pair{word_at(from + at + 8 * row), word_at(from + at + 64 + 8 * row)};
    }
    transpose(rows);
#pragma GCC unroll 8
    for (std::size_t row = 0; row < 8; ++row) {
      std::memcpy(to + (row * size + at) / 8, &rows[row], sizeof(Pair));
    }
  }
}

inline void unshuffle_bytes(const std::byte* from, std::byte* to, std::size_t size) {
  using namespace shuffle_detail;
  for (std::size_t at = 0; at < size; at += sizeof(Blocks)) {
    Blocks rows;
#pragma GCC unroll 8
    for (std::size_t row = 0; row < 8; ++row) {
      std::memcpy(&rows[row], from + (row * size + at) / 8, sizeof(Pair));
    }
    transpose(rows);
#pragma GCC unroll 8
    for (std::size_t row = 0; row < 8; ++row) {
      const std::uint64_t first = rows[row][0], second = rows[row][1];
      std::memcpy(to + at + 8 * row, &first, sizeof first);
      std::memcpy(to + at + 64 + 8 * row, &second, sizeof second);
    }
  }
}

}  // namespace ebbtide
