#include "preload/support/unpaged_callers.hpp"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "base/units.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

// What _dl_find_object() fills, which older headers lack.
struct FoundObject {
  unsigned long long flags;
  void* start;
  void* end;
  link_map* library;
  std::array<unsigned long long, 16> rest;
};
extern "C" __attribute__((weak, visibility("default"))) int find_object(
    const void*, FoundObject*) __asm__("_dl_find_object");

namespace {

// How the file names of accelerators' and fabrics' libraries begin.
constexpr auto kDrivers = std::to_array<std::string_view>(
    {"libcuda.",  "libcudart", "libnvidia-", "libnccl", "libnvshmem", "libcufile", "libhsa",
     "libamdhip", "librccl",   "libdrm",     "libze_",  "libigdrcl",  "libascend", "libhccl",
     "libtpu",    "libnrt.",   "libibverbs", "libmlx4", "libmlx5",    "libefa",    "libfabric",
     "libucs",    "libuct",    "libucp",     "libucm",  "libpsm",     "liburing"});

// The loader keeps one copy of each library's path, so its address names the library.
constinit std::array<const char*, 3> allocator_paths{};

// Null for code that lies in no library.
const char* path_of(const void* code) {
  if (FoundObject found{}; find_object != nullptr) {
    return find_object(code, &found) == 0 ? found.library->l_name : nullptr;
  }
  struct Search {
    Address code;
    const char* path;
  } search{address_of(code), nullptr};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw_search) {
        auto& [wanted, path] = *static_cast<Search*>(raw_search);
        for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
          const Range loaded{library->dlpi_addr + segment.p_vaddr, segment.p_memsz};
          if (segment.p_type == PT_LOAD && loaded.contains(wanted)) path = library->dlpi_name;
        }
        return path != nullptr ? 1 : 0;
      },
      &search);
  return search.path;
}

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
  std::string_view name = path;
  name.remove_prefix(name.rfind('/') + 1);
  if (name.starts_with("libpthread.")) return true;  // a part of libc, before glibc 2.34
  return std::ranges::any_of(kDrivers, [&](auto start) { return name.starts_with(start); });
}

}  // namespace ebbtide::preload
