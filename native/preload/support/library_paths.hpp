// Finds the library that holds some code. It uses no malloc and takes no lock: a fork leaves the
// loader's lock with whichever thread had it, and the child must still be able to allocate.
#pragma once

namespace ebbtide::preload {

// The loader's own copy of the path, or null for code that lies in no library.
const char* path_of(const void* code);

// Call this before freeing a block for the loader. It may be a record that a search is reading.
void wait_for_library_searches();

}  // namespace ebbtide::preload
