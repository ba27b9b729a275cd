// The ways in which contents are made smaller. All of it is signal-safe.
#pragma once

#include <optional>

#include "pages/page.hpp"
#include "storage/codecs.hpp"

namespace ebbtide {

// Those that use a codec, fastest first.
inline constexpr std::array kEncodings{Encoding::kLz4, Encoding::kShuffledLz4, Encoding::kZstd,
                                       Encoding::kShuffledZstd};
// A round trip over the time to encode. Both codecs expand much faster than they compress.
inline constexpr double kWithDecompression = 1.4;

// The memory for one direction. One thread at a time uses it.
struct Coder {
  [[nodiscard]] bool open_for_encoding(const Codecs& codecs, std::size_t max_size) {
    return codecs.open_for_compression(workspace) && scratch.grow(max_size);
  }
  [[nodiscard]] bool open_for_decoding(const Codecs& codecs, std::size_t max_size) {
    return codecs.open_for_decompression(workspace) && scratch.grow(max_size);
  }
  bool is_open() const { return scratch.size() != 0; }

  CodecWorkspace workspace;
  MappedArray<std::byte> scratch;
};

bool can_encode(const Codecs& codecs, Encoding encoding);
// Returns the size of the result, or 0 if it does not fit.
std::size_t encode(const Codecs& codecs, Coder& coder, Encoding encoding,
                   std::span<const std::byte> from, std::span<std::byte> to);
// False unless the result fills `to` exactly. Damaged input is safe, and `to` may overlap it.
bool decode(const Codecs& codecs, Coder& coder, Encoding encoding, std::span<const std::byte> from,
            std::span<std::byte> to);

std::optional<std::uint64_t> repeated_word(std::span<const std::byte> bytes);
void repeat_word(std::uint64_t word, std::span<std::byte> to);

}  // namespace ebbtide
