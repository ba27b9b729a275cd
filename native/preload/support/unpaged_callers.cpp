#include "preload/support/unpaged_callers.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "preload/support/hook.hpp"
#include "preload/support/library_paths.hpp"

namespace ebbtide::preload {

namespace {

// How the file names of accelerators' and fabrics' libraries begin.
constexpr auto kDrivers = std::to_array<std::string_view>(
    {"libcuda.",  "libcudart", "libnvidia-", "libnccl", "libnvshmem", "libcufile", "libhsa",
     "libamdhip", "librccl",   "libdrm",     "libze_",  "libigdrcl",  "libascend", "libhccl",
     "libtpu",    "libnrt.",   "libibverbs", "libmlx4", "libmlx5",    "libefa",    "libfabric",
     "libucs",    "libuct",    "libucp",     "libucm",  "libpsm",     "liburing"});

// The loader keeps one copy of each library's path, so its address names the library.
constinit std::array<const char*, 3> allocator_paths{};

// A program that only takes the function's address has a symbol for it too, but an undefined one.
const char* path_of_definition(void* function) {
  Dl_info library{};
  void* symbol = nullptr;
  if (dladdr1(function, &library, &symbol, RTLD_DL_SYMENT) == 0 || symbol == nullptr ||
      static_cast<const ElfW(Sym)*>(symbol)->st_shndx == SHN_UNDEF ||
      library.dli_fname == library_path()) {
    return nullptr;
  }
  return path_of(function);
}

std::string_view file_name(std::string_view path) {
  path.remove_prefix(path.rfind('/') + 1);
  return path;
}

}  // namespace

void find_other_allocators() {
  allocator_paths = {path_of_definition(look_up(RTLD_DEFAULT, "malloc")),
                     path_of_definition(look_up(RTLD_DEFAULT, "calloc")),
                     path_of(look_up(RTLD_NEXT, "calloc"))};
}

bool is_unpaged_caller(const void* code) {
  const char* const path = path_of(code);
  if (path == nullptr) return false;
  if (std::ranges::find(allocator_paths, path) != allocator_paths.end()) return true;
  const std::string_view name = file_name(path);
  if (name.starts_with("libpthread.")) return true;  // a part of libc, before glibc 2.34
  return std::ranges::any_of(kDrivers, [&](auto start) { return name.starts_with(start); });
}

bool is_tensor_allocator(const void* code) {
  const char* const path = path_of(code);
  return path != nullptr && file_name(path) == "libc10.so";
}

}  // namespace ebbtide::preload
