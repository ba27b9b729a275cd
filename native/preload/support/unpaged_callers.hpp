// The libraries whose anonymous mappings and small blocks are never paged.
//
// A driver gives its own memory to its device in ways that no hook sees. And libc, like the
// engine's own threads, calls malloc with every signal blocked, so no allocator that serves those
// calls may fault.
#pragma once

namespace ebbtide::preload {

// Call this once, at startup.
void find_other_allocators();
// Whether the address is in the code of such a library. This uses no malloc, and takes no lock.
bool is_unpaged_caller(const void* code);

// The reverse: a library whose mappings may be paged even where calls cannot be trapped. On
// AArch64, PyTorch's libc10 has a mimalloc of its own, which serves nothing but tensors. Those meet
// the kernel only through libc, like the blocks that PyTorch takes from posix_memalign() elsewhere.
// Other allocators' mappings hold paths and locks too, which any call or inline assembly may name.
bool is_tensor_allocator(const void* code);

}  // namespace ebbtide::preload
