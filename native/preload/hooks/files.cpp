// The calls that fill a file without a buffer. If it is in tmpfs, they add to the job's memory.
#include <fcntl.h>

#include <algorithm>

#include "preload/memory/pins.hpp"
#include "preload/process/descriptors.hpp"
#include "preload/process/growth.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

// A copy into a file, of up to `size` bytes. The offsets may be null, and may be managed.
template <class Call>
ssize_t copy_between(int source, const off_t* from, int target, const off_t* to, std::size_t size,
                     const Call& call) {
  Pins pins(from, sizeof *from);
  pins.add(to, sizeof *to);
  if (!has_job()) return call();
  const std::size_t max_size =
      size < kMinClaimedGrowth ? size : readable_bytes(source, from != nullptr ? *from : -1, size);
  return with_claim(growth_of_write(target, to != nullptr ? *to : -1, max_size), call);
}

}  // namespace

#define HOOK_SENDFILE(name)                                                                   \
  HOOK(ssize_t, name, (int target, int source, off_t* from, size_t size)) {                   \
    return copy_between(source, from, target, nullptr, size,                                  \
                        [&] { return NEXT(name)(unless_ours(target), source, from, size); }); \
  }
HOOK_SENDFILE(sendfile)
HOOK_SENDFILE(sendfile64)

#define HOOK_COPY(name)                                                                 \
  HOOK(ssize_t, name,                                                                   \
       (int source, off_t* from, int target, off_t* to, size_t size, unsigned flags)) { \
    return copy_between(source, from, target, to, size, [&] {                           \
      return NEXT(name)(source, from, unless_ours(target), to, size, flags);            \
    });                                                                                 \
  }
HOOK_COPY(copy_file_range)
HOOK_COPY(splice)

#define HOOK_POSIX_FALLOCATE(name)                                                        \
  HOOK(int, name, (int descriptor, off_t offset, off_t size)) {                           \
    return with_claim(growth_of_write(descriptor, offset, std::max<off_t>(size, 0)),      \
                      [&] { return NEXT(name)(unless_ours(descriptor), offset, size); }); \
  }
HOOK_POSIX_FALLOCATE(posix_fallocate)
HOOK_POSIX_FALLOCATE(posix_fallocate64)

#define HOOK_FALLOCATE(name)                                                                    \
  HOOK(int, name, (int descriptor, int mode, off_t offset, off_t size)) {                       \
    const bool fills = (mode & FALLOC_FL_PUNCH_HOLE) == 0 && size > 0;                          \
    return with_claim(growth_of_write(descriptor, offset, fills ? size : 0),                    \
                      [&] { return NEXT(name)(unless_ours(descriptor), mode, offset, size); }); \
  }
HOOK_FALLOCATE(fallocate)
HOOK_FALLOCATE(fallocate64)

}  // namespace ebbtide::preload
