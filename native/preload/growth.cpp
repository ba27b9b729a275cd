#include "preload/growth.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "preload/descriptors.hpp"
#include "preload/fork.hpp"
#include "preload/growth_timer.hpp"
#include "preload/hook.hpp"
#include "preload/pins.hpp"
#include "preload/signals.hpp"

namespace ebbtide::preload {
namespace {

std::int64_t bounded(std::size_t size) {
  return static_cast<std::int64_t>(std::min<std::size_t>(size, INT64_MAX / 4));
}

std::int64_t position(int descriptor, off_t offset) {
  return offset >= 0 ? offset : std::max(sys::call(SYS_lseek, descriptor, 0, SEEK_CUR), 0L);
}

std::int64_t stored_bytes(const struct stat& file) { return file.st_blocks * 512; }

// Devices such as /dev/null lie in a tmpfs too.
bool is_memory_file(int descriptor, struct stat& file) {
  struct statfs system{};
  return sys::call(SYS_fstat, descriptor, &file) == 0 && S_ISREG(file.st_mode) &&
         sys::call(SYS_fstatfs, descriptor, &system) == 0 && system.f_type == TMPFS_MAGIC;
}

// Of filling `size` bytes of the file: no more than its holes, and what lies beyond its end.
Growth growth_of_filling(int descriptor, off_t offset, std::int64_t size) {
  struct stat file{};
  if (!is_memory_file(descriptor, file)) return {};
  const bool appends = (sys::call(SYS_fcntl, descriptor, F_GETFL) & O_APPEND) != 0;
  const std::int64_t start = appends ? file.st_size : bounded(position(descriptor, offset));
  const std::int64_t holes = std::max<std::int64_t>(file.st_size - stored_bytes(file), 0);
  const std::int64_t beyond = std::max<std::int64_t>(start + size - file.st_size, 0);
  return {std::min(size, holes + beyond), descriptor, stored_bytes(file)};
}

std::int64_t absent_bytes(Range range) {
  const std::size_t page = sys::page_size();
  std::array<unsigned char, 512> states{};
  std::size_t absent = 0;
  for (Range rest = range.inner(page); !rest.empty();) {
    const std::size_t pages = std::min(rest.size / page, states.size());
    if (sys::call(SYS_mincore, rest.start, pages * page, states.data()) < 0) break;
    absent += std::count_if(states.begin(), states.begin() + pages,
                            [](unsigned char state) { return (state & 1) == 0; });
    rest = Range::between(rest.start + pages * page, rest.end());
  }
  return bounded(absent * page);
}

// Null for a child that must leave the engine alone.
Process* joined_process() {
  if (job_reference() == nullptr || is_vfork_child()) return nullptr;
  Process* self = join();
  return self != nullptr && self->fork_mark.is_set() ? self : nullptr;
}

// A copy into a file, of up to `size` bytes. The offsets may be null, and may be managed.
template <class Call>
ssize_t copy_between(int source, const off_t* from, int target, const off_t* to, std::size_t size,
                     const Call& call) {
  Pins pins(from, sizeof *from);
  pins.add(to, sizeof *to);
  if (job_reference() == nullptr) return call();
  const std::size_t most =
      size < kNotableGrowth ? size : deliverable(source, from != nullptr ? *from : -1, size);
  return with_room(growth_of_write(target, to != nullptr ? *to : -1, most), call);
}

}  // namespace

// Asking what a descriptor is takes two calls, so small writes are looked at only now and then, and
// taken for a sample of those in between.
Growth growth_of_write(int descriptor, off_t offset, std::size_t size) {
  static thread_local constinit std::size_t unseen = 0;
  unseen += bounded(size);
  if (unseen < kNotableGrowth || job_reference() == nullptr) return {};
  const std::int64_t earlier = bounded(std::exchange(unseen, 0)) - bounded(size);
  Growth growth = growth_of_filling(descriptor, offset, bounded(size));
  if (growth.bytes != 0) growth.file_bytes_before -= earlier;
  return growth;
}

Growth growth_of_read(int descriptor, off_t offset, Range buffer) {
  if (buffer.size < kNotableGrowth || job_reference() == nullptr) return {};
  const std::size_t size = deliverable(descriptor, offset, buffer.size);
  return {size < kNotableGrowth ? 0 : absent_bytes({buffer.start, size})};
}

// A pipe or a socket delivers what its buffer holds, which is too little to matter.
std::size_t deliverable(int source, off_t offset, std::size_t size) {
  struct stat file{};
  if (sys::call(SYS_fstat, source, &file) < 0) return 0;
  if (S_ISFIFO(file.st_mode) || S_ISSOCK(file.st_mode)) return std::min(size, kNotableGrowth / 16);
  if (!S_ISREG(file.st_mode)) return std::min<std::size_t>(size, INT32_MAX);
  return std::min<std::size_t>(size,
                               std::max<std::int64_t>(file.st_size - position(source, offset), 0));
}

void claim_room(Growth& growth) {
  const sys::KeepErrno keep;
  if (Process* self = joined_process()) {
    growth.bytes = std::min(growth.bytes, self->ledger.budget());
    self->budget_monitor.claim(growth.bytes);
    growth.fork_generation = fork_generation();
  } else {
    growth.bytes = 0;
  }
}

void release_room(const Growth& growth) {
  // A signal handler may have forked during the call. The claim stays in the parent's row.
  if (growth.bytes == 0 || growth.fork_generation != fork_generation()) return;
  if (struct stat file{}; sys::call(SYS_fstat, growth.memory_file, &file) == 0) {
    process().ledger.totals().shared_memory_added +=
        std::max<std::int64_t>(stored_bytes(file) - growth.file_bytes_before, 0);
  }
  process().budget_monitor.release(growth.bytes);
}

Growth prepare_for_mapping(std::size_t size, int protection, int flags, int descriptor,
                           off_t offset) {
  const bool is_anonymous = (flags & MAP_ANONYMOUS) != 0, is_shared = (flags & MAP_SHARED) != 0;
  if ((protection & PROT_WRITE) == 0) return {};
  if (is_anonymous) note_unmanaged(size);
  if (size < kNotableGrowth || job_reference() == nullptr) return {};
  start_growth_timer();
  const Growth all = is_shared && !is_anonymous
                         ? growth_of_filling(descriptor, offset, bounded(size))
                         : Growth{is_shared || is_anonymous ? bounded(size) : 0};
  // An allocator may be the caller of a private mapping, and must not be entered again, as joining
  // the job or starting a thread would do.
  if (all.bytes == 0 || (!is_shared && !has_joined())) return {};
  if ((flags & MAP_POPULATE) != 0) return {all.bytes};
  Process* self = is_shared ? joined_process() : nullptr;
  if (self != nullptr) self->budget_monitor.expect(all.bytes);
  return {};
}

#define HOOK_SENDFILE(name)                                                                \
  HOOK(ssize_t, name, (int target, int source, off_t* from, size_t size)) {                \
    return copy_between(source, from, target, nullptr, size,                               \
                        [&] { return NEXT(name)(shielded(target), source, from, size); }); \
  }
HOOK_SENDFILE(sendfile)
HOOK_SENDFILE(sendfile64)

#define HOOK_COPY(name)                                                                 \
  HOOK(ssize_t, name,                                                                   \
       (int source, off_t* from, int target, off_t* to, size_t size, unsigned flags)) { \
    return copy_between(source, from, target, to, size, [&] {                           \
      return NEXT(name)(source, from, shielded(target), to, size, flags);               \
    });                                                                                 \
  }
HOOK_COPY(copy_file_range)
HOOK_COPY(splice)

#define HOOK_POSIX_FALLOCATE(name)                                                    \
  HOOK(int, name, (int descriptor, off_t offset, off_t size)) {                       \
    return with_room(growth_of_write(descriptor, offset, std::max<off_t>(size, 0)),   \
                     [&] { return NEXT(name)(shielded(descriptor), offset, size); }); \
  }
HOOK_POSIX_FALLOCATE(posix_fallocate)
HOOK_POSIX_FALLOCATE(posix_fallocate64)

#define HOOK_FALLOCATE(name)                                                                \
  HOOK(int, name, (int descriptor, int mode, off_t offset, off_t size)) {                   \
    const bool fills = (mode & FALLOC_FL_PUNCH_HOLE) == 0 && size > 0;                      \
    return with_room(growth_of_write(descriptor, offset, fills ? size : 0),                 \
                     [&] { return NEXT(name)(shielded(descriptor), mode, offset, size); }); \
  }
HOOK_FALLOCATE(fallocate)
HOOK_FALLOCATE(fallocate64)

}  // namespace ebbtide::preload
