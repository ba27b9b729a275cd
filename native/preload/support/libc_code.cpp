#include "preload/support/libc_code.hpp"

#include <gnu/libc-version.h>
#include <link.h>
#include <sys/auxv.h>

#include <span>

#include "base/units.hpp"

namespace ebbtide::preload {
namespace {

Range libc_code;
Range loader_code;

int inspect_library(dl_phdr_info* library, std::size_t, void*) {
  for (const auto& segment : std::span(library->dlpi_phdr, library->dlpi_phnum)) {
    if (segment.p_type != PT_LOAD || (segment.p_flags & PF_X) == 0) continue;
    const Range code{library->dlpi_addr + segment.p_vaddr, segment.p_memsz};
    if (code.contains(reinterpret_cast<Address>(&gnu_get_libc_version))) libc_code = code;
    if (library->dlpi_addr == getauxval(AT_BASE) && library->dlpi_addr != 0) loader_code = code;
  }
  return 0;
}

}  // namespace

void find_libc_code() { dl_iterate_phdr(inspect_library, nullptr); }

Range code_of_libc() { return libc_code; }

bool is_libc(const void* code) {
  return libc_code.contains(address_of(code)) || loader_code.contains(address_of(code));
}

}  // namespace ebbtide::preload
