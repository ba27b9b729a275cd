#include "platform/checksum.hpp"

#include <array>
#include <cstring>

#if defined(__x86_64__)
#include <nmmintrin.h>
#define EBBTIDE_CRC_TARGET __attribute__((target("sse4.2")))
#elif defined(__aarch64__)
#include <arm_acle.h>
#include <sys/auxv.h>
#define EBBTIDE_CRC_TARGET __attribute__((target("+crc")))
#endif

namespace ebbtide {
namespace {

constexpr std::uint32_t kSeed = 0xFFFFFFFF;

// One-to-one in `crc`, so damage that the CRC sees in one block always changes the sum.
std::uint32_t mix(std::uint32_t crc, std::size_t offset) {
  const std::uint32_t spread = (crc + static_cast<std::uint32_t>(offset >> 12)) * 0x9E3779B1U;
  return (spread ^ (spread >> 15)) * 0x2C1B3C6DU;
}

constexpr auto kTable = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
    std::uint32_t crc = byte;
    for (int bit = 0; bit < 8; ++bit) crc = (crc >> 1) ^ ((crc & 1) != 0 ? 0x82F63B78U : 0);
    table[byte] = crc;
  }
  return table;
}();

#ifdef EBBTIDE_CRC_TARGET

bool has_crc_instruction() {
#ifdef __x86_64__
  return __builtin_cpu_supports("sse4.2") != 0;
#else
  return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#endif
}

// The instruction takes three cycles but can start on each, so several blocks run side by side.
// They lie `stride` apart: long runs through memory are fetched half again as fast as short ones.
template <std::size_t kLanes>
EBBTIDE_CRC_TARGET std::uint32_t sum_blocks(const std::byte* data, std::size_t offset,
                                            std::size_t stride) {
  std::uint64_t crcs[kLanes];
  for (auto& crc : crcs) crc = kSeed;
#pragma GCC unroll 8
  for (std::size_t at = 0; at < kChecksumBlock; at += sizeof(std::uint64_t)) {
#pragma GCC unroll 4
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      std::uint64_t word = 0;
      std::memcpy(&word, data + lane * stride + at, sizeof word);
#ifdef __x86_64__
      crcs[lane] = _mm_crc32_u64(crcs[lane], word);
#else
      crcs[lane] = __crc32cd(static_cast<std::uint32_t>(crcs[lane]), word);
#endif
    }
  }
  std::uint32_t sum = 0;
  for (std::size_t lane = 0; lane < kLanes; ++lane) {
    sum += mix(static_cast<std::uint32_t>(crcs[lane]), offset + lane * stride);
  }
  return sum;
}

#endif

}  // namespace

std::uint32_t portable_checksum(const std::byte* data, std::size_t size, std::size_t offset) {
  std::uint32_t sum = 0;
  for (std::size_t block = 0; block < size; block += kChecksumBlock) {
    std::uint32_t crc = kSeed;
    for (std::size_t at = block; at < block + kChecksumBlock; ++at) {
      crc = (crc >> 8) ^ kTable[(crc ^ std::to_integer<std::uint32_t>(data[at])) & 0xFF];
    }
    sum += mix(crc, offset + block);
  }
  return sum;
}

std::uint32_t checksum(const std::byte* data, std::size_t size, std::size_t offset) {
#ifdef EBBTIDE_CRC_TARGET
  if (has_crc_instruction()) {
    std::uint32_t sum = 0;
    const std::size_t quarter = size / kChecksumBlock / 4 * kChecksumBlock;
    for (std::size_t at = 0; at < quarter; at += kChecksumBlock) {
      sum += sum_blocks<4>(data + at, offset + at, quarter);
    }
    for (std::size_t at = 4 * quarter; at < size; at += kChecksumBlock) {
      sum += sum_blocks<1>(data + at, offset + at, 0);
    }
    return sum;
  }
#endif
  return portable_checksum(data, size, offset);
}

}  // namespace ebbtide
