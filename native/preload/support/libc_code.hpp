// Tells the calls that libc and the loader make from those of the program.
#pragma once

#include "base/units.hpp"

namespace ebbtide::preload {

// Call this once, at startup.
void find_libc_code();
// Whether the address is in the code of libc or the loader. What those allocate for themselves
// reaches the kernel without passing our hooks, so it must not be paged.
bool is_libc(const void* code);
bool is_loader(const void* code);
Range code_of_libc();

}  // namespace ebbtide::preload
