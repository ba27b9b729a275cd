#include "guest/shared_memory.hpp"

#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>

#include <algorithm>

#include "guest/guest.hpp"
#include "guest/hook.hpp"

namespace ebbtide::guest {
namespace {

// The headroom takes care of less.
constexpr std::size_t kNotable = 4 * kMiB;

// How much of the first `size` bytes may yet come to take memory.
std::size_t unfilled_bytes(int descriptor, std::size_t size) {
  if (descriptor < 0) return size;
  struct statfs system{};
  struct stat file{};
  if (sys::call(SYS_fstatfs, descriptor, &system) < 0 || system.f_type != TMPFS_MAGIC ||
      sys::call(SYS_fstat, descriptor, &file) < 0) {
    return 0;
  }
  const auto holes = std::max<std::int64_t>(file.st_size - file.st_blocks * 512, 0);
  const std::size_t beyond = size - std::min<std::size_t>(size, file.st_size);
  return std::min(size, holes + beyond);
}

}  // namespace

void expect_shared_memory(int descriptor, std::size_t size) {
  if (size < kNotable || job_reference() == nullptr) return;
  const std::size_t bytes = unfilled_bytes(descriptor, size);
  if (bytes < kNotable) return;
  if (Guest* self = join(); self != nullptr && self->fork_mark.is_set()) self->keeper.expect(bytes);
}

// These fill a file in tmpfs at once. PyTorch calls one before it maps a shared tensor.
#define HOOK_FALLOCATE(name)                                            \
  HOOK(int, name, (int descriptor, off_t offset, off_t size)) {         \
    if (descriptor >= 0 && offset >= 0 && size > 0) {                   \
      expect_shared_memory(descriptor, std::size_t{0} + offset + size); \
    }                                                                   \
    return NEXT(name)(descriptor, offset, size);                        \
  }
HOOK_FALLOCATE(posix_fallocate)
HOOK_FALLOCATE(posix_fallocate64)

}  // namespace ebbtide::guest
