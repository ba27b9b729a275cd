#include "storage/encoding.hpp"

#include <algorithm>
#include <cstring>

#include "storage/shuffle.hpp"

namespace ebbtide {
namespace {

Codec codec_of(Encoding encoding) {
  return encoding == Encoding::kLz4 || encoding == Encoding::kShuffledLz4 ? Codec::kLz4
                                                                          : Codec::kZstd;
}

bool is_shuffled(Encoding encoding) {
  return encoding == Encoding::kShuffledLz4 || encoding == Encoding::kShuffledZstd;
}

}  // namespace

bool can_encode(const Codecs& codecs, Encoding encoding) {
  return codecs.version(codec_of(encoding)) != nullptr;
}

std::size_t encode(const Codecs& codecs, Coder& coder, Encoding encoding,
                   std::span<const std::byte> from, std::span<std::byte> to) {
  if (is_shuffled(encoding)) {
    shuffle_bytes(from.data(), coder.scratch.data(), from.size());
    from = {coder.scratch.data(), from.size()};
  }
  return codecs.compress(codec_of(encoding), coder.workspace, from, to);
}

bool decode(const Codecs& codecs, Coder& coder, Encoding encoding, std::span<const std::byte> from,
            std::span<std::byte> to) {
  std::byte* const scratch = coder.scratch.data();
  if (!codecs.decompress(codec_of(encoding), coder.workspace, from, {scratch, to.size()})) {
    return false;
  }
  if (is_shuffled(encoding)) {
    unshuffle_bytes(scratch, to.data(), to.size());
  } else {
    std::memcpy(to.data(), scratch, to.size());
  }
  return true;
}

std::optional<std::uint64_t> repeated_word(std::span<const std::byte> bytes) {
  std::uint64_t word = 0;
  if (std::memcmp(bytes.data(), &bytes[sizeof word], bytes.size() - sizeof word) != 0) {
    return std::nullopt;
  }
  std::memcpy(&word, bytes.data(), sizeof word);
  return word;
}

void repeat_word(std::uint64_t word, std::span<std::byte> to) {
  std::fill_n(reinterpret_cast<std::uint64_t*>(to.data()), to.size() / sizeof word, word);
}

}  // namespace ebbtide
