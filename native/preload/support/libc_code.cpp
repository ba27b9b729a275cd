#include "preload/support/libc_code.hpp"

#include <gnu/libc-version.h>
#include <link.h>
#include <sys/auxv.h>

#include <algorithm>
#include <array>
#include <span>
#include <string_view>

#include "base/units.hpp"

namespace ebbtide::preload {
namespace {

Range libc_code;
Range loader_code;
// Before glibc 2.34, these parts of libc were files of their own.
constexpr std::array<std::string_view, 3> kParts{"/libpthread.so.0", "/librt.so.1", "/libdl.so.2"};
std::array<Range, kParts.size()> code_of_parts;

int inspect_library(dl_phdr_info* library, std::size_t, void*) {
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
    const Range code{library->dlpi_addr + segment.p_vaddr, segment.p_memsz};
    if (code.contains(reinterpret_cast<Address>(&gnu_get_libc_version))) libc_code = code;
    if (library->dlpi_addr == getauxval(AT_BASE) && library->dlpi_addr != 0) loader_code = code;
    for (std::size_t part = 0; part < kParts.size(); ++part) {
      if (std::string_view(library->dlpi_name).ends_with(kParts[part])) code_of_parts[part] = code;
    }
  }
  return 0;
}

}  // namespace

void find_libc_code() { dl_iterate_phdr(inspect_library, nullptr); }

Range code_of_libc() { return libc_code; }

bool is_loader(const void* code) { return loader_code.contains(address_of(code)); }

bool is_libc(const void* code) {
  const auto holds_it = [code](Range range) { return range.contains(address_of(code)); };
  return holds_it(libc_code) || holds_it(loader_code) ||
         std::ranges::any_of(code_of_parts, holds_it);
}

}  // namespace ebbtide::preload
