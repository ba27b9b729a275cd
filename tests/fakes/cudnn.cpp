// Looks for a workspace as PyTorch's convolutions do. It is built against PyTorch's own header.
#include <c10/util/Exception.h>

// Returns the size of the workspace that it got, by halving until one fits.
extern "C" std::size_t find_workspace(void* (*allocate)(std::size_t, int, void*), std::size_t size,
                                      char* last_message, std::size_t room) {
  for (; size != 0; size /= 2) {
    try {
      allocate(size, 0, nullptr);
      break;
    } catch (const c10::OutOfMemoryError& error) {
      std::string(error.what_without_backtrace()).copy(last_message, room - 1);
    }
  }
  return size;
}
