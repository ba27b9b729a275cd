// Questions about descriptors that the program owns, and about paths. All are signal-safe.
#pragma once

#include <sys/stat.h>

#include <cstdint>
#include <optional>

namespace ebbtide::sys {

using FileStatus = struct stat;

std::optional<FileStatus> file_status(int descriptor);
bool is_in_tmpfs(int descriptor);
// 0 for a descriptor that cannot seek.
std::int64_t file_position(int descriptor);
// The access mode and the flags such as O_APPEND, or a negative errno.
long open_flags(int descriptor);
// SOCK_STREAM, SOCK_DGRAM and so on.
std::optional<int> socket_type(int descriptor);
// Whether a read would give data at once.
bool has_input(int descriptor);
void close(int descriptor);

// True only if the path is known not to exist.
bool is_missing(const char* path);

}  // namespace ebbtide::sys
