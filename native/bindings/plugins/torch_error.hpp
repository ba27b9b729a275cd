// Throws PyTorch's own error for a lack of memory, without its headers.
//
// PyTorch catches only that type when it retries cuDNN with a smaller workspace, and turns only
// that type into torch.OutOfMemoryError.
#pragma once

namespace ebbtide::plugins {

// Looks for the type in the libc10.so that is loaded, and says whether it is there.
bool find_torch_out_of_memory();
// Returns if the type has not been found.
void throw_torch_out_of_memory(const char* message);

}  // namespace ebbtide::plugins
