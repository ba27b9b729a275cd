// The read and write families.

#include <alloca.h>
#include <fcntl.h>
#include <sys/syscall.h>

#include <cstdlib>

#include "platform/files.hpp"
#include "preload/engine/arena.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/traps.hpp"
#include "preload/memory/transfer.hpp"
#include "preload/process/descriptors.hpp"
#include "preload/process/growth.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

// To preadv2 and pwritev2, -1 means the file's own position.
off_t advanced(off_t offset, std::size_t done) {
  return offset < 0 ? offset : offset + static_cast<off_t>(done);
}

// A write may fill a file in memory, and a read a buffer that is not paged.
Growth growth_of(int descriptor, Direction direction, off_t offset,
                 std::span<const iovec> buffers) {
  Growth growth;
  std::size_t total = 0;
  for (const iovec& buffer : buffers) {
    total += buffer.iov_len;
    if (direction == Direction::kIn && !is_managed(buffer.iov_base)) {
      const Range range{address_of(buffer.iov_base), buffer.iov_len};
      growth.bytes += growth_of_read(descriptor, offset, range).bytes;
    }
  }
  return direction == Direction::kIn ? growth : growth_of_write(descriptor, offset, total);
}

template <class Call>
ssize_t single(int descriptor, Direction direction, off_t offset, const void* start, size_t size,
               const Call& call) {
  const iovec buffer{const_cast<void*>(start), size};
  return with_claim(growth_of(descriptor, direction, offset, {&buffer, 1}),
                    [&] { return transfer_buffer(descriptor, direction, start, size, call); });
}

template <class Call>
ssize_t vectored(int descriptor, Direction direction, const iovec* buffers, long count,
                 const Call& call, Splitting splitting = Splitting::kByDescriptor) {
  if (!involves_managed(buffers_of(buffers, count))) return call(buffers, count, 0);
  return transfer_vector({descriptor, direction, buffers_of(buffers, count), splitting},
                         [&](std::span<const iovec> window, std::size_t done) {
                           return call(window.data(), window.size(), done);
                         });
}

// Only our side can be pinned. The job's processes have their arenas at one address, as a rule.
template <class Next>
ssize_t between_processes(Next next, Direction direction, pid_t other, const iovec* ours,
                          long count, const iovec* theirs, long their_count, long flags) {
  const std::span<const iovec> remote = buffers_of(theirs, their_count);
  if (remote.empty()) return next(other, ours, count, theirs, their_count, flags);
  auto* rest = static_cast<iovec*>(alloca(remote.size_bytes()));
  const auto call = [&](const iovec* window, long parts, size_t done) {
    const std::span<iovec> left = slice(remote, done, SIZE_MAX, rest);
    const ssize_t moved = next(other, window, parts, rest, static_cast<long>(left.size()), flags);
    if (moved < 0 && errno == EFAULT && !left.empty() && is_managed(left[0].iov_base)) {
      static std::atomic<bool> said;
      say_once(said,
               "warning: a direct copy to or from another process failed, since its memory is "
               "paged. With MPI, turn single-copy (CMA) transfers off.");
    }
    return moved;
  };
  return vectored(-1, direction, ours, count, call, Splitting::kFile);
}

}  // namespace

#define HOOK_PLAIN(name, Buffer, direction)                                                    \
  HOOK(ssize_t, name, (int descriptor, Buffer start, size_t size)) {                           \
    return single(descriptor, direction, -1, start, size, [&](void* at, size_t part, size_t) { \
      return TRANSFER(name)(unless_ours(descriptor), at, part);                                \
    });                                                                                        \
  }
HOOK_PLAIN(read, void*, Direction::kIn)
HOOK_PLAIN(write, const void*, Direction::kOut)

#define HOOK_POSITIONAL(name, Buffer, direction)                                              \
  HOOK(ssize_t, name, (int descriptor, Buffer start, size_t size, off_t offset)) {            \
    return single(                                                                            \
        descriptor, direction, offset, start, size, [&](void* at, size_t part, size_t done) { \
          return TRANSFER(name)(unless_ours(descriptor), at, part, advanced(offset, done));   \
        });                                                                                   \
  }
HOOK_POSITIONAL(pread, void*, Direction::kIn)
HOOK_POSITIONAL(pread64, void*, Direction::kIn)
HOOK_POSITIONAL(pwrite, const void*, Direction::kOut)
HOOK_POSITIONAL(pwrite64, const void*, Direction::kOut)

HOOK(ssize_t, __read_chk, (int descriptor, void* start, size_t size, size_t capacity)) {
  return hook_read(descriptor, start, checked(size, capacity));
}
HOOK(ssize_t, __pread_chk, (int descriptor, void* start, size_t size, off_t at, size_t capacity)) {
  return hook_pread(descriptor, start, checked(size, capacity), at);
}
HOOK(ssize_t, __pread64_chk,
     (int descriptor, void* start, size_t size, off_t at, size_t capacity)) {
  return hook_pread64(descriptor, start, checked(size, capacity), at);
}

// `parameters` and `arguments` continue the lists after the count.
#define COMMA_LIST(...) __VA_OPT__(, ) __VA_ARGS__
#define HOOK_VECTORED(name, direction, offset, parameters, arguments)                            \
  HOOK(ssize_t, name, (int descriptor, const iovec* buffers, int count COMMA_LIST parameters)) { \
    const auto call = [&](const iovec* window, int parts, [[maybe_unused]] size_t done) {        \
      return TRANSFER(name)(unless_ours(descriptor), window, parts COMMA_LIST arguments);        \
    };                                                                                           \
    return with_claim(growth_of(descriptor, direction, offset, buffers_of(buffers, count)),      \
                      [&] { return vectored(descriptor, direction, buffers, count, call); });    \
  }
HOOK_VECTORED(readv, Direction::kIn, -1, (), ())
HOOK_VECTORED(writev, Direction::kOut, -1, (), ())
HOOK_VECTORED(preadv, Direction::kIn, at, (off_t at), (advanced(at, done)))
HOOK_VECTORED(preadv64, Direction::kIn, at, (off_t at), (advanced(at, done)))
HOOK_VECTORED(pwritev, Direction::kOut, at, (off_t at), (advanced(at, done)))
HOOK_VECTORED(pwritev64, Direction::kOut, at, (off_t at), (advanced(at, done)))
HOOK_VECTORED(preadv2, Direction::kIn, at, (off_t at, int flags), (advanced(at, done), flags))
HOOK_VECTORED(preadv64v2, Direction::kIn, at, (off_t at, int flags), (advanced(at, done), flags))
HOOK_VECTORED(pwritev2, Direction::kOut, at, (off_t at, int flags), (advanced(at, done), flags))
HOOK_VECTORED(pwritev64v2, Direction::kOut, at, (off_t at, int flags), (advanced(at, done), flags))

// A pipe keeps references to the pages that it is given, so it is given copies.
HOOK(ssize_t, vmsplice, (int descriptor, const iovec* buffers, size_t count, unsigned flags)) {
  const bool reads = (sys::open_flags(descriptor) & O_ACCMODE) == O_RDONLY;
  return vectored(
      descriptor, reads ? Direction::kIn : Direction::kOut, buffers, static_cast<long>(count),
      [&](const iovec* window, size_t parts, size_t) {
        return TRANSFER(vmsplice)(descriptor, window, parts, flags);
      },
      reads ? Splitting::kStream : Splitting::kRetained);
}

HOOK(ssize_t, getrandom, (void* start, size_t size, unsigned flags)) {
  return transfer_buffer(
      -1, Direction::kIn, start, size,
      [&](void* at, size_t part, size_t) { return TRANSFER(getrandom)(at, part, flags); },
      Splitting::kFile);
}

HOOK(void, arc4random_buf, (void* start, size_t size)) {
  const auto fill = [](void* at, size_t part, size_t) {
    NEXT(arc4random_buf)(at, part);
    // Before glibc 2.36, this hook stands in front of libbsd's, which RTLD_NEXT may not reach.
    for (size_t done = 0; IS_MISSING(arc4random_buf) && done < part;) {
      const long got = sys::call(SYS_getrandom, address_of(at) + done, part - done, 0);
      if (got < 0 && got != -EINTR) std::abort();
      done += std::max(got, 0L);
    }
    return static_cast<ssize_t>(part);
  };
  transfer_buffer(-1, Direction::kIn, start, size, fill, Splitting::kFile);
}

#define HOOK_BETWEEN_PROCESSES(name, direction)                                                  \
  HOOK(ssize_t, name,                                                                            \
       (pid_t other, const iovec* ours, long count, const iovec* theirs, long their_count,       \
        long flags)) {                                                                           \
    return between_processes(TRANSFER(name), direction, other, ours, count, theirs, their_count, \
                             flags);                                                             \
  }
HOOK_BETWEEN_PROCESSES(process_vm_readv, Direction::kIn)
HOOK_BETWEEN_PROCESSES(process_vm_writev, Direction::kOut)

}  // namespace ebbtide::preload
