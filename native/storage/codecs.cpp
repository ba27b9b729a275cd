#include "storage/codecs.hpp"

#include <dlfcn.h>
#include <gnu/libc-version.h>

#include <cstring>
#include <type_traits>

namespace ebbtide {
namespace {

constexpr int kZstdLevel = 1;
constexpr auto kLz4 = static_cast<std::size_t>(Codec::kLz4);
constexpr auto kZstd = static_cast<std::size_t>(Codec::kZstd);

}  // namespace

#ifdef EBBTIDE_CODECS_BUILT_IN

// The symbol gets a name of ours, so that it takes the type which the member gives it.
#define FIND(library, name, member)                                                \
  [&] {                                                                            \
    extern std::remove_pointer_t<decltype(member)> built_in_##name __asm__(#name); \
    return member = built_in_##name, static_cast<void>(library), true;             \
  }()

void Codecs::load() {
  load_lz4(nullptr);
  load_zstd(nullptr);
}

const char* Codecs::origin(Codec codec) {
  return codec == Codec::kLz4 ? "the built-in lz4" : "the built-in zstd";
}

#else

template <class Function>
static bool find(void* library, const char* name, Function*& function) {
  function = reinterpret_cast<Function*>(dlsym(library, name));
  return function != nullptr;
}
#define FIND(library, name, member) find(library, #name, member)

// The libraries go into a namespace of their own. Otherwise a program that brings other versions
// with the same names would be given ours.
void Codecs::load() {
  // An older glibc would load a second libpthread there, which takes over the first one's signals.
  if (strverscmp(gnu_get_libc_version(), "2.34") < 0) return;
  Lmid_t space = LM_ID_NEWLM;
  for (const std::size_t codec : {kLz4, kZstd}) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
    space = LM_ID_BASE;  // the sanitizers cannot follow a second libc
#endif
    void* library = dlmopen(space, kCodecLibraries[codec], RTLD_NOW | RTLD_LOCAL);
    if (library == nullptr || dlinfo(library, RTLD_DI_LMID, &space) != 0) continue;
    codec == kLz4 ? load_lz4(library) : load_zstd(library);
  }
}

const char* Codecs::origin(Codec codec) { return kCodecLibraries[static_cast<std::size_t>(codec)]; }

#endif

void Codecs::load_lz4(void* library) {
  const char* (*version)() = nullptr;
  if (FIND(library, LZ4_versionString, version) &&
      FIND(library, LZ4_sizeofState, lz4_.state_size) &&
      FIND(library, LZ4_compress_fast_extState, lz4_.compress) &&
      FIND(library, LZ4_decompress_safe, lz4_.decompress)) {
    versions_[kLz4] = version();
  }
}

void Codecs::load_zstd(void* library) {
  const char* (*version)() = nullptr;
  if (FIND(library, ZSTD_versionString, version) &&
      FIND(library, ZSTD_estimateCCtxSize, zstd_.compressor_size) &&
      FIND(library, ZSTD_estimateDCtxSize, zstd_.decompressor_size) &&
      FIND(library, ZSTD_initStaticCCtx, zstd_.make_compressor) &&
      FIND(library, ZSTD_initStaticDCtx, zstd_.make_decompressor) &&
      FIND(library, ZSTD_compressCCtx, zstd_.compress) &&
      FIND(library, ZSTD_decompressDCtx, zstd_.decompress)) {
    versions_[kZstd] = version();
  }
}

bool Codecs::open_for_compression(CodecWorkspace& workspace) const {
  const std::size_t lz4 = versions_[kLz4] != nullptr ? round_up(lz4_.state_size(), 64) : 0;
  const std::size_t zstd = versions_[kZstd] != nullptr ? zstd_.compressor_size(kZstdLevel) : 0;
  if (!workspace.memory.grow(lz4 + zstd)) return false;
  workspace.contexts[kLz4] = workspace.memory.data();
  if (zstd == 0) return true;
  workspace.contexts[kZstd] = zstd_.make_compressor(workspace.memory.data() + lz4, zstd);
  return workspace.contexts[kZstd] != nullptr;
}

bool Codecs::open_for_decompression(CodecWorkspace& workspace) const {
  if (versions_[kZstd] == nullptr) return true;
  if (!workspace.memory.grow(zstd_.decompressor_size())) return false;
  workspace.contexts[kZstd] =
      zstd_.make_decompressor(workspace.memory.data(), workspace.memory.size());
  return workspace.contexts[kZstd] != nullptr;
}

std::size_t Codecs::compress(Codec codec, CodecWorkspace& workspace,
                             std::span<const std::byte> from, std::span<std::byte> to) const {
  if (codec == Codec::kLz4) {
    return lz4_.compress(workspace.contexts[kLz4], from.data(), to.data(),
                         static_cast<int>(from.size()), static_cast<int>(to.size()), 1);
  }
  const std::size_t size = zstd_.compress(workspace.contexts[kZstd], to.data(), to.size(),
                                          from.data(), from.size(), kZstdLevel);
  return size <= to.size() ? size : 0;  // zstd's errors are huge sizes
}

bool Codecs::decompress(Codec codec, CodecWorkspace& workspace, std::span<const std::byte> from,
                        std::span<std::byte> to) const {
  if (codec == Codec::kLz4) {
    const auto room = static_cast<int>(to.size());
    return lz4_.decompress(from.data(), to.data(), static_cast<int>(from.size()), room) == room;
  }
  return zstd_.decompress(workspace.contexts[kZstd], to.data(), to.size(), from.data(),
                          from.size()) == to.size();
}

}  // namespace ebbtide
