#include "preload/process/growth.hpp"

#include <fcntl.h>
#include <sys/mman.h>

#include <algorithm>
#include <utility>

#include "platform/files.hpp"
#include "platform/process.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/process/join.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

std::int64_t bounded(std::size_t size) {
  return static_cast<std::int64_t>(std::min<std::size_t>(size, INT64_MAX / 4));
}

std::int64_t position(int descriptor, off_t offset) {
  return offset >= 0 ? offset : sys::file_position(descriptor);
}

std::int64_t stored_bytes(const sys::FileStatus& file) { return file.st_blocks * 512; }

// Filling `size` bytes of a file in tmpfs adds no more than its holes, and what lies beyond its
// end.
Growth growth_of_filling(int descriptor, off_t offset, std::int64_t size) {
  const std::optional<sys::FileStatus> file = sys::file_status(descriptor);
  // Devices such as /dev/null lie in a tmpfs too.
  if (!file || !S_ISREG(file->st_mode) || !sys::is_in_tmpfs(descriptor)) return {};
  const bool appends = (sys::open_flags(descriptor) & O_APPEND) != 0;
  const std::int64_t start = appends ? file->st_size : bounded(position(descriptor, offset));
  const std::int64_t holes = std::max<std::int64_t>(file->st_size - stored_bytes(*file), 0);
  const std::int64_t beyond = std::max<std::int64_t>(start + size - file->st_size, 0);
  return {std::min(size, holes + beyond), descriptor, stored_bytes(*file)};
}

// False in a child that was made without the fork handlers, and so must leave the engine alone.
bool join_if_allowed() {
  return has_job() && !is_vfork_child() && join() && engine().fork_mark.is_set();
}

}  // namespace

// Asking what a descriptor is takes two system calls. So small writes are examined only now and
// then, and the writes in between are assumed to have gone to the same file.
Growth growth_of_write(int descriptor, off_t offset, std::size_t size) {
  static thread_local constinit std::size_t unexamined = 0;
  unexamined += bounded(size);
  if (unexamined < kMinClaimedGrowth || !has_job()) return {};
  const std::int64_t earlier = bounded(std::exchange(unexamined, 0)) - bounded(size);
  Growth growth = growth_of_filling(descriptor, offset, bounded(size));
  if (growth.bytes != 0) growth.file_bytes_before -= earlier;
  return growth;
}

Growth growth_of_read(int descriptor, off_t offset, Range buffer) {
  if (buffer.size < kMinClaimedGrowth || !has_job()) return {};
  const std::size_t size = readable_bytes(descriptor, offset, buffer.size);
  return {size < kMinClaimedGrowth ? 0 : bounded(sys::absent_bytes({buffer.start, size}))};
}

// A pipe or a socket delivers what its buffer holds, which is too little to matter.
std::size_t readable_bytes(int source, off_t offset, std::size_t size) {
  const std::optional<sys::FileStatus> file = sys::file_status(source);
  if (!file) return 0;
  if (S_ISFIFO(file->st_mode) || S_ISSOCK(file->st_mode))
    return std::min(size, kMinClaimedGrowth / 16);
  if (!S_ISREG(file->st_mode)) return std::min<std::size_t>(size, INT32_MAX);
  return std::min<std::size_t>(size,
                               std::max<std::int64_t>(file->st_size - position(source, offset), 0));
}

void claim_room(Growth& growth) {
  const sys::KeepErrno keep;
  if (join_if_allowed()) {
    growth.bytes = std::min(growth.bytes, engine().ledger.budget());
    budget_monitor().claim(growth.bytes);
    growth.fork_generation = engine().fork_generation;
  } else {
    growth.bytes = 0;
  }
}

void release_room(const Growth& growth) {
  // A signal handler may have forked during the call. The claim stays in the parent's row.
  if (growth.bytes == 0 || growth.fork_generation != engine().fork_generation) return;
  if (const std::optional<sys::FileStatus> file = sys::file_status(growth.memory_file)) {
    engine().ledger.totals().shared_memory_added +=
        std::max<std::int64_t>(stored_bytes(*file) - growth.file_bytes_before, 0);
  }
  budget_monitor().release(growth.bytes);
}

Growth prepare_for_mapping(std::size_t size, int protection, int flags, int descriptor,
                           off_t offset) {
  const bool is_anonymous = (flags & MAP_ANONYMOUS) != 0, is_shared = (flags & MAP_SHARED) != 0;
  if ((protection & PROT_WRITE) == 0) return {};
  if (is_anonymous) note_unmanaged(size);
  if (size < kMinClaimedGrowth || !has_job()) return {};
  start_growth_timer();
  const Growth all = is_shared && !is_anonymous
                         ? growth_of_filling(descriptor, offset, bounded(size))
                         : Growth{is_shared || is_anonymous ? bounded(size) : 0};
  // An allocator may be the caller of a private mapping, and must not be entered again, as joining
  // the job or starting a thread would do.
  if (all.bytes == 0 || (!is_shared && !has_joined())) return {};
  if ((flags & MAP_POPULATE) != 0) return {all.bytes};
  if (is_shared && join_if_allowed()) budget_monitor().expect(all.bytes);
  return {};
}

}  // namespace ebbtide::preload
