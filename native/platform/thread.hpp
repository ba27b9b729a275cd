// Threads of the engine's own.
#pragma once

#include <pthread.h>

#include <optional>

namespace ebbtide {

// The thread takes none of the program's signals. Not signal-safe, and may call malloc.
std::optional<pthread_t> start_thread(void* (*body)(void*), void* argument);

}  // namespace ebbtide
