// The calls that change mappings. In the arena they would tear frames apart, so each is either
// done in the engine's terms, or passed on after its range has been wired.
#pragma once

#include <sys/types.h>

#include "preload/hook.hpp"

namespace ebbtide::preload {

EXPORT(void*, mmap, (void*, size_t, int, int, int, off_t))
EXPORT(int, munmap, (void*, size_t))
EXPORT(void*, mremap, (void*, size_t, size_t, int, void*))
EXPORT(int, mprotect, (void*, size_t, int))
EXPORT(int, msync, (void*, size_t, int))
EXPORT(int, madvise, (void*, size_t, int))

}  // namespace ebbtide::preload
