// Calls whose pointers lead to small objects: paths, structures, futexes. They are rarely managed,
// but a program that carves its own objects out of a large block makes them so.
//
// A hook's shape has one letter for each argument:
//   .        not a pointer
//   #        a descriptor, which must not be one of the engine's
//   s        a string
//   p        a structure of up to a kilobyte
//   P        the same, up to 16 KiB
//   m        a signal mask
//   0 to 5   a buffer, with its size in that argument
//   a to f   an array of poll requests, counted in argument 0 to 5
//   A to F   an array of epoll events, likewise
#include <poll.h>
#include <pthread.h>
#include <sys/epoll.h>

#include <cstring>
#include <string_view>

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/hooks/dma.hpp"
#include "preload/memory/pins.hpp"
#include "preload/process/descriptors.hpp"
#include "preload/signals/masks.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {
namespace {

// A buffer can be of any size, but none of these calls needs more of it.
constexpr std::size_t kMaxPinnedPerArgument = 4 * kMiB;

constexpr bool is_pointer(char letter) { return letter != '.' && letter != '#'; }

std::size_t size_at(char letter, const Words& words, const void* pointer) {
  // Counts are ints in most signatures, and the upper half of their register is undefined.
  const auto count = [&](char first) { return static_cast<std::uint32_t>(words[letter - first]); };
  if (letter == 's') return std::strlen(static_cast<const char*>(pointer)) + 1;
  if (letter == 'p') return kKiB;
  if (letter == 'P') return 16 * kKiB;
  if (letter >= 'a') return count('a') * sizeof(pollfd);
  if (letter >= 'A') return count('A') * sizeof(epoll_event);
  return count('0');
}

__attribute__((noinline)) long call_pinned(Function next, std::string_view shape, Words words) {
  Pins pins;
  std::optional<WaitMask> mask;
  for (std::size_t index = 0; index < shape.size(); ++index) {
    const void* pointer = bytes_at(words[index]);
    const char letter = shape[index];
    if (letter == 'm') {
      words[index] = sys::word(mask.emplace(static_cast<const sigset_t*>(pointer)).get());
    } else if (is_pointer(letter) && is_managed(pointer)) {
      pins.add(pointer, std::min(size_at(letter, words, pointer), kMaxPinnedPerArgument),
               letter == 's' ? Access::kRead : Access::kWrite);
    }
  }
  return next(words[0], words[1], words[2], words[3], words[4], words[5]);
}

__attribute__((always_inline)) inline long forward(Function next, std::string_view shape,
                                                   Words words) {
  bool is_slow = false;
#pragma GCC unroll 6
  for (std::size_t index = 0; index < shape.size(); ++index) {
    if (shape[index] == '#') words[index] = unless_ours(static_cast<int>(words[index]));
    is_slow |=
        shape[index] == 'm' || (is_pointer(shape[index]) && is_managed(bytes_at(words[index])));
  }
  if (is_slow) [[unlikely]] {
    return call_pinned(next, shape, words);
  }
  return next(words[0], words[1], words[2], words[3], words[4], words[5]);
}

}  // namespace

#define PLAIN(name, shape) \
  HOOK(long, name, SIX_WORDS) { return forward(NEXT(name), shape, {a, b, c, d, e, f}); }
#define PLAIN_64(name, shape) PLAIN(name, shape) PLAIN(name##64, shape)

// Opening a device that does DMA is our only sign of it.
#define OPENING(name, shape, path)                                 \
  HOOK(long, name, SIX_WORDS) {                                    \
    if (!may_open(reinterpret_cast<const char*>(path))) return -1; \
    return forward(NEXT(name), shape, {a, b, c, d, e, f});         \
  }

// clang-format off
OPENING(open, "s", a) OPENING(open64, "s", a) OPENING(__open_2, "s", a) OPENING(__open64_2, "s", a)
OPENING(openat, ".s", b) OPENING(openat64, ".s", b)
OPENING(__openat_2, ".s", b) OPENING(__openat64_2, ".s", b)
PLAIN_64(creat, "s") PLAIN_64(fopen, "s") PLAIN_64(freopen, "s") PLAIN(opendir, "s")
PLAIN_64(scandir, "s") PLAIN_64(mkstemp, "p") PLAIN_64(mkostemp, "p") PLAIN_64(mkstemps, "p")
PLAIN_64(mkostemps, "p") PLAIN(mkdtemp, "p") PLAIN(memfd_create, "s") PLAIN_64(scandirat, ".s")
PLAIN(setmntent, "s") PLAIN(mq_open, "s..p") PLAIN(mq_unlink, "s") PLAIN(ftok, "s")
PLAIN(name_to_handle_at, ".spp") PLAIN(open_by_handle_at, ".p")

PLAIN(dup, "#") PLAIN(fdopen, "#") PLAIN_64(ftruncate, "#")
PLAIN_64(fcntl, "#.p") PLAIN_64(lockf, "#")

PLAIN_64(stat, "sp") PLAIN_64(lstat, "sp") PLAIN_64(fstat, "#p") PLAIN_64(fstatat, ".sp")
PLAIN_64(__xstat, ".sp") PLAIN_64(__lxstat, ".sp") PLAIN_64(__fxstat, ".#p")
PLAIN_64(__fxstatat, "..sp") PLAIN(statx, ".s..p") PLAIN_64(statfs, "sp") PLAIN_64(fstatfs, ".p")
PLAIN_64(statvfs, "s") PLAIN(access, "s") PLAIN(faccessat, ".s") PLAIN(eaccess, "s")
PLAIN(euidaccess, "s") PLAIN(pathconf, "s")
PLAIN(readlink, "s2") PLAIN(readlinkat, ".s3") PLAIN(__readlink_chk, "s2")
PLAIN(__readlinkat_chk, ".s3") PLAIN(getcwd, "1") PLAIN(__getcwd_chk, "1") PLAIN(getdents64, ".2")
PLAIN(ttyname_r, ".2") PLAIN(ptsname_r, ".2") PLAIN_64(getdirentries, ".2")

PLAIN(chdir, "s") PLAIN(chroot, "s") PLAIN(mkdir, "s") PLAIN(mkdirat, ".s") PLAIN(rmdir, "s")
PLAIN(unlink, "s") PLAIN(unlinkat, ".s") PLAIN(remove, "s") PLAIN(rename, "ss")
PLAIN(renameat, ".s.s") PLAIN(renameat2, ".s.s") PLAIN(link, "ss") PLAIN(linkat, ".s.s")
PLAIN(symlink, "ss") PLAIN(symlinkat, "s.s") PLAIN(mkfifo, "s") PLAIN(mkfifoat, ".s")
PLAIN(mknod, "s") PLAIN(mknodat, ".s") PLAIN(chmod, "s") PLAIN(fchmodat, ".s") PLAIN(chown, "s")
PLAIN(lchown, "s") PLAIN(fchownat, ".s") PLAIN_64(truncate, "s") PLAIN(utime, "s")
PLAIN(utimes, "s") PLAIN(utimensat, ".sp") PLAIN(futimens, ".p") PLAIN(inotify_add_watch, ".s")
PLAIN(lutimes, "s") PLAIN(futimesat, ".s") PLAIN(lchmod, "s") PLAIN(__xmknod, ".s")
PLAIN(getxattr, "ss3") PLAIN(lgetxattr, "ss3") PLAIN(fgetxattr, ".s3") PLAIN(setxattr, "ss3")
PLAIN(lsetxattr, "ss3") PLAIN(fsetxattr, ".s3") PLAIN(listxattr, "s2") PLAIN(llistxattr, "s2")
PLAIN(flistxattr, ".2") PLAIN(removexattr, "ss") PLAIN(lremovexattr, "ss") PLAIN(fremovexattr, ".s")

PLAIN(pipe, "p") PLAIN(pipe2, "p") PLAIN(ioctl, "..P") PLAIN(signalfd, ".p")
PLAIN(eventfd_read, ".p") PLAIN(getentropy, "1") PLAIN(mq_getattr, ".p") PLAIN(mq_setattr, ".pp")
PLAIN(mq_send, ".2") PLAIN(mq_timedsend, ".2..p") PLAIN(mq_receive, ".2.p")
PLAIN(mq_timedreceive, ".2.pp") PLAIN(msgsnd, ".P") PLAIN(msgrcv, ".P") PLAIN(semop, ".P")
PLAIN(semtimedop, ".P.p") PLAIN(semctl, "...P") PLAIN(shmctl, "..p") PLAIN(msgctl, "..p")

PLAIN(socketpair, "...p") PLAIN(bind, ".p") PLAIN(connect, ".p") PLAIN(accept, ".pp")
PLAIN(accept4, ".pp") PLAIN(getsockname, ".pp") PLAIN(getpeername, ".pp")
PLAIN(getsockopt, "...Pp") PLAIN(setsockopt, "...4")

PLAIN(poll, "b") PLAIN(__poll_chk, "b") PLAIN(ppoll, "b..m") PLAIN(__ppoll_chk, "b..m")
PLAIN(select, ".ppp") PLAIN(pselect, ".ppp.m") PLAIN(epoll_ctl, "...p") PLAIN(epoll_wait, ".C")
PLAIN(epoll_pwait, ".C..m") PLAIN(epoll_pwait2, ".C.pm")

PLAIN(wait, "p") PLAIN(waitpid, ".p") PLAIN(wait3, "p.p") PLAIN(wait4, ".p.p") PLAIN(waitid, "..p")
PLAIN(getrusage, ".p") PLAIN(times, "p") PLAIN(uname, "p") PLAIN(sysinfo, "p")
PLAIN_64(getrlimit, ".p") PLAIN_64(setrlimit, ".p") PLAIN_64(prlimit, "..pp") PLAIN(prctl, ".p")
PLAIN(sched_getaffinity, "..1") PLAIN(sched_setaffinity, "..1")
PLAIN(pthread_getaffinity_np, "..1") PLAIN(pthread_setaffinity_np, "..1")
PLAIN(pthread_setname_np, ".s") PLAIN(pthread_getname_np, ".2") PLAIN(getgroups, ".P")
PLAIN(setgroups, ".P") PLAIN(getresuid, "ppp") PLAIN(getresgid, "ppp") PLAIN(getcpu, "pp")
PLAIN(sched_getparam, ".p") PLAIN(sched_setparam, ".p") PLAIN(sched_setscheduler, "..p")
PLAIN(pthread_setschedparam, "..p") PLAIN(capget, "pp") PLAIN(capset, "pp")
PLAIN(clock_getres, ".p") PLAIN(timer_gettime, ".p") PLAIN(thrd_sleep, "pp")
PLAIN(nanosleep, "pp") PLAIN(clock_nanosleep, "..pp")
PLAIN(getitimer, ".p") PLAIN(setitimer, ".pp") PLAIN(timer_settime, "..pp")
PLAIN(timerfd_settime, "..pp") PLAIN(timerfd_gettime, ".p")
PLAIN(sigwait, "p") PLAIN(sigwaitinfo, "pp") PLAIN(sigtimedwait, "ppp") PLAIN(sigpending, "p")

// glibc aborts if a futex wait finds its page gone. Waking needs no page, or fails harmlessly.
PLAIN(pthread_clockjoin_np, "...p") PLAIN(pthread_mutex_timedlock, "pp")
PLAIN(pthread_mutex_clocklock, "p.p") PLAIN(pthread_cond_wait, "pp")
PLAIN(pthread_cond_timedwait, "ppp") PLAIN(pthread_cond_clockwait, "pp.p")
PLAIN(pthread_cond_signal, "p") PLAIN(pthread_cond_broadcast, "p") PLAIN(pthread_cond_destroy, "p")
PLAIN(pthread_rwlock_rdlock, "p") PLAIN(pthread_rwlock_wrlock, "p")
PLAIN(pthread_rwlock_timedrdlock, "pp") PLAIN(pthread_rwlock_timedwrlock, "pp")
PLAIN(pthread_rwlock_clockrdlock, "p.p") PLAIN(pthread_rwlock_clockwrlock, "p.p")
PLAIN(pthread_barrier_wait, "p") PLAIN(pthread_barrier_destroy, "p") PLAIN(pthread_once, "p")
PLAIN(pthread_timedjoin_np, "..p") PLAIN(sem_wait, "p") PLAIN(sem_timedwait, "pp")
PLAIN(sem_clockwait, "p.p") PLAIN(mtx_lock, "p") PLAIN(mtx_timedlock, "pp") PLAIN(cnd_wait, "pp")
PLAIN(cnd_timedwait, "ppp") PLAIN(cnd_signal, "p") PLAIN(cnd_broadcast, "p") PLAIN(call_once, "p")
    // clang-format on

    // No pin: the engine reads the clock under its lock, perhaps on a stack in a managed block.
    HOOK(int, clock_gettime, (clockid_t clock, timespec* time)) {
  if (!is_managed(time)) [[likely]] {
    return NEXT(clock_gettime)(clock, time);
  }
  timespec on_stack{};
  const int result = NEXT(clock_gettime)(clock, &on_stack);
  if (result == 0) *time = on_stack;
  return result;
}

HOOK(int, pthread_mutex_lock, (pthread_mutex_t * mutex)) {
  if (!is_managed(mutex)) [[likely]] {
    return NEXT(pthread_mutex_lock)(mutex);
  }
  if (const int result = pthread_mutex_trylock(mutex); result != EBUSY) return result;
  const Pins pins(mutex, sizeof(pthread_mutex_t));
  return NEXT(pthread_mutex_lock)(mutex);
}

}  // namespace ebbtide::preload
