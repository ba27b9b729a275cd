// The checksum of spilled data: CRC-32C of each 4 KiB block, mixed with its place and summed.
// So blocks are checked in parallel, and the sums of a page's parts add up to the page's.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ebbtide {

inline constexpr std::size_t kChecksumBlock = 4096;

// `size` and `offset`, the data's place in its page, are multiples of kChecksumBlock.
std::uint32_t checksum(const std::byte* data, std::size_t size, std::size_t offset = 0);

// What checksum() falls back to on a processor with no CRC instruction.
std::uint32_t portable_checksum(const std::byte* data, std::size_t size, std::size_t offset = 0);

}  // namespace ebbtide
