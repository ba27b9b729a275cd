// lz4 and zstd. A wheel has them built in. Any other build loads the system's libraries at run
// time, so that neither is needed to install.
#pragma once

#include <array>
#include <span>

#include "platform/mapped_array.hpp"

namespace ebbtide {

enum class Codec : std::uint8_t { kLz4, kZstd };
inline constexpr std::array kCodecLibraries{"liblz4.so.1", "libzstd.so.1"};

// One thread at a time uses a workspace. The libraries get all their memory from it.
struct CodecWorkspace {
  MappedArray<std::byte> memory;
  std::array<void*, kCodecLibraries.size()> contexts{};
};

// Everything but load() is signal-safe, and may be called only for a codec that has been loaded.
class Codecs {
 public:
  // Call it once. It may take the dynamic loader's lock, and use malloc.
  void load();
  // Where the codec is looked for, as `ebbtide doctor` names it.
  static const char* origin(Codec codec);
  // Null if the codec was not found.
  const char* version(Codec codec) const { return versions_[static_cast<std::size_t>(codec)]; }

  [[nodiscard]] bool open_for_compression(CodecWorkspace& workspace) const;
  [[nodiscard]] bool open_for_decompression(CodecWorkspace& workspace) const;
  // Returns the size of the result, or 0 if it does not fit.
  std::size_t compress(Codec codec, CodecWorkspace& workspace, std::span<const std::byte> from,
                       std::span<std::byte> to) const;
  // False unless the result fills `to` exactly. Damaged input is safe.
  bool decompress(Codec codec, CodecWorkspace& workspace, std::span<const std::byte> from,
                  std::span<std::byte> to) const;

 private:
  void load_lz4(void* library);
  void load_zstd(void* library);

  struct Lz4 {
    int (*state_size)();
    int (*compress)(void* state, const void* from, void* to, int size, int room, int acceleration);
    int (*decompress)(const void* from, void* to, int size, int room);
  };
  struct Zstd {
    std::size_t (*compressor_size)(int level);
    std::size_t (*decompressor_size)();
    void* (*make_compressor)(void* memory, std::size_t size);
    void* (*make_decompressor)(void* memory, std::size_t size);
    std::size_t (*compress)(void* context, void* to, std::size_t room, const void* from,
                            std::size_t size, int level);
    std::size_t (*decompress)(void* context, void* to, std::size_t room, const void* from,
                              std::size_t size);
  };

  Lz4 lz4_{};
  Zstd zstd_{};
  std::array<const char*, kCodecLibraries.size()> versions_{};
};

}  // namespace ebbtide
