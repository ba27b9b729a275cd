// The libraries whose anonymous mappings and small blocks are never paged.
//
// A driver gives its own memory to its device in ways that no hook sees. And libc, like the
// engine's own threads, calls malloc with every signal blocked, so no allocator that serves those
// calls may fault.
#pragma once

namespace ebbtide::preload {

// Call this once, at startup.
void find_other_allocators();
// Whether the address is in the code of such a library. This uses no malloc, and from glibc 2.35 on
// it takes no lock.
bool is_unpaged_caller(const void* code);

}  // namespace ebbtide::preload
