#include "platform/files.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "platform/system.hpp"

namespace ebbtide::sys {

std::optional<FileStatus> file_status(int descriptor) {
  FileStatus status{};
  if (call(SYS_fstat, descriptor, &status) < 0) return std::nullopt;
  return status;
}

bool is_in_tmpfs(int descriptor) {
  struct statfs system{};
  return call(SYS_fstatfs, descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

std::int64_t file_position(int descriptor) {
  return std::max(call(SYS_lseek, descriptor, 0, SEEK_CUR), 0L);
}

long open_flags(int descriptor) { return call(SYS_fcntl, descriptor, F_GETFL); }

std::optional<int> socket_type(int descriptor) {
  int type = 0;
  socklen_t size = sizeof type;
  if (call(SYS_getsockopt, descriptor, SOL_SOCKET, SO_TYPE, &type, &size) < 0) return std::nullopt;
  return type;
}

bool has_input(int descriptor) {
  pollfd query{descriptor, POLLIN, 0};
  const timespec at_once{};
  return call(SYS_ppoll, &query, 1, &at_once, nullptr, 0) == 1 &&
         (query.revents & (POLLIN | POLLERR)) == POLLIN;
}

void close(int descriptor) { call(SYS_close, descriptor); }

bool is_missing(const char* path) { return call(SYS_faccessat, AT_FDCWD, path, F_OK) == -ENOENT; }

}  // namespace ebbtide::sys
