// Calls whose pointers lead to small objects: paths, structures, futexes. Where calls are trapped,
// these hooks only spare the frequent ones that cost. Elsewhere they pin what is managed, as it is
// when a program carves its own objects out of a large block.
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
#include <tuple>

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/hooks/dma.hpp"
#include "preload/memory/pins.hpp"
#include "preload/process/descriptors.hpp"
#include "preload/signals/masks.hpp"
#include "preload/support/dispatch.hpp"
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

// What may be done without the trap.
enum class Shortcut : std::uint8_t {
  kNone,
  // The function hands the kernel only what its shape names, and calls nothing of the program's.
  kThin,
  // The same, and a call that has failed with EFAULT has had no effect.
  kRepeatable,
};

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

// The memory is nearly always there, so the first attempt is made without the trap.
__attribute__((noinline)) long call_hopefully(Function next, const Words& words) {
  const int saved_errno = errno;
  const long result = std::apply(untrapped(next), words);
  if (static_cast<int>(result) != -1 || errno != EFAULT) return result;
  errno = saved_errno;
  return std::apply(next, words);
}

__attribute__((always_inline)) inline long forward(Function next, std::string_view shape,
                                                   Shortcut shortcut, Words words) {
  bool is_slow = false;
#pragma GCC unroll 6
  for (std::size_t index = 0; index < shape.size(); ++index) {
    if (shape[index] == '#') words[index] = unless_ours(static_cast<int>(words[index]));
    is_slow |=
        shape[index] == 'm' || (is_pointer(shape[index]) && is_managed(bytes_at(words[index])));
  }
  if (is_slow) {
    if (!pages_all_memory()) return call_pinned(next, shape, words);
    if (shortcut == Shortcut::kRepeatable) return call_hopefully(next, words);
  } else if (shortcut != Shortcut::kNone) {
    return untrapped(next)(words[0], words[1], words[2], words[3], words[4], words[5]);
  }
  return next(words[0], words[1], words[2], words[3], words[4], words[5]);
}

}  // namespace

#define FORWARD(name, shape, shortcut) \
  HOOK(long, name, SIX_WORDS) { return forward(NEXT(name), shape, shortcut, {a, b, c, d, e, f}); }
#define PLAIN(name, shape) FORWARD(name, shape, Shortcut::kNone)
#define THIN(name, shape) FORWARD(name, shape, Shortcut::kThin)
#define REPEATABLE(name, shape) FORWARD(name, shape, Shortcut::kRepeatable)
#define PLAIN_64(name, shape) PLAIN(name, shape) PLAIN(name##64, shape)
#define THIN_64(name, shape) THIN(name, shape) THIN(name##64, shape)
#define REPEATABLE_64(name, shape) REPEATABLE(name, shape) REPEATABLE(name##64, shape)

// Opening a device that does DMA is our only sign of it.
#define OPENING(name, shape, path)                                                \
  HOOK(long, name, SIX_WORDS) {                                                   \
    if (!may_open(reinterpret_cast<const char*>(path))) return -1;                \
    return forward(NEXT(name), shape, Shortcut::kRepeatable, {a, b, c, d, e, f}); \
  }

// clang-format off
OPENING(open, "s", a) OPENING(open64, "s", a) OPENING(__open_2, "s", a) OPENING(__open64_2, "s", a)
OPENING(openat, ".s", b) OPENING(openat64, ".s", b) OPENING(__openat_2, ".s", b)
OPENING(__openat64_2, ".s", b) PLAIN_64(creat, "s") PLAIN_64(fopen, "s") PLAIN_64(freopen, "s")
PLAIN(opendir, "s") PLAIN_64(scandir, "s") PLAIN_64(mkstemp, "p") PLAIN_64(mkostemp, "p")
PLAIN_64(mkstemps, "p") PLAIN_64(mkostemps, "p") PLAIN(mkdtemp, "p") PLAIN(memfd_create, "s")
PLAIN_64(scandirat, ".s") PLAIN(setmntent, "s") PLAIN(mq_open, "s..p") PLAIN(mq_unlink, "s")
PLAIN(ftok, "s") PLAIN(name_to_handle_at, ".spp") PLAIN(open_by_handle_at, ".p")

THIN(dup, "#") PLAIN(fdopen, "#") THIN_64(ftruncate, "#") THIN_64(fcntl, "#.p") PLAIN_64(lockf, "#")

REPEATABLE_64(stat, "sp") REPEATABLE_64(lstat, "sp") REPEATABLE_64(fstat, "#p")
REPEATABLE_64(fstatat, ".sp") REPEATABLE_64(__xstat, ".sp") REPEATABLE_64(__lxstat, ".sp")
REPEATABLE_64(__fxstat, ".#p") REPEATABLE_64(__fxstatat, "..sp") REPEATABLE(statx, ".s..p")
PLAIN_64(statfs, "sp") PLAIN_64(fstatfs, ".p") PLAIN_64(statvfs, "s") REPEATABLE(access, "s")
REPEATABLE(faccessat, ".s") PLAIN(eaccess, "s") PLAIN(euidaccess, "s") PLAIN(pathconf, "s")
REPEATABLE(readlink, "s2") REPEATABLE(readlinkat, ".s3") PLAIN(__readlink_chk, "s2")
PLAIN(__readlinkat_chk, ".s3") PLAIN(getcwd, "1") PLAIN(__getcwd_chk, "1") PLAIN(getdents64, ".2")
PLAIN(ttyname_r, ".2") PLAIN(ptsname_r, ".2") PLAIN_64(getdirentries, ".2")
// An older glibc builds the path in the caller's buffer, and hands that to the kernel.
PLAIN(realpath, "sP") PLAIN(__realpath_chk, "sP")

PLAIN(chdir, "s") PLAIN(chroot, "s") REPEATABLE(mkdir, "s") PLAIN(mkdirat, ".s") PLAIN(rmdir, "s")
REPEATABLE(unlink, "s") REPEATABLE(unlinkat, ".s") PLAIN(remove, "s") REPEATABLE(rename, "ss")
PLAIN(renameat, ".s.s") PLAIN(renameat2, ".s.s") PLAIN(link, "ss") PLAIN(linkat, ".s.s")
PLAIN(symlink, "ss") PLAIN(symlinkat, "s.s") PLAIN(mkfifo, "s") PLAIN(mkfifoat, ".s")
PLAIN(mknod, "s") PLAIN(mknodat, ".s") PLAIN(chmod, "s") PLAIN(fchmodat, ".s") PLAIN(chown, "s")
PLAIN(lchown, "s") PLAIN(fchownat, ".s") PLAIN_64(truncate, "s") PLAIN(utime, "s")
PLAIN(utimes, "s") PLAIN(utimensat, ".sp") PLAIN(futimens, ".p") PLAIN(inotify_add_watch, ".s")
PLAIN(lutimes, "s") PLAIN(futimesat, ".s") PLAIN(lchmod, "s") PLAIN(__xmknod, ".s")
PLAIN(__xmknodat, "..s")
PLAIN(getxattr, "ss3") PLAIN(lgetxattr, "ss3") PLAIN(fgetxattr, ".s3") PLAIN(setxattr, "ss3")
PLAIN(lsetxattr, "ss3") PLAIN(fsetxattr, ".s3") PLAIN(listxattr, "s2") PLAIN(llistxattr, "s2")
PLAIN(flistxattr, ".2") PLAIN(removexattr, "ss") PLAIN(lremovexattr, "ss") PLAIN(fremovexattr, ".s")

PLAIN(pipe, "p") THIN(pipe2, "p") PLAIN(ioctl, "..P") PLAIN(signalfd, ".p")
PLAIN(eventfd_read, ".p") PLAIN(getentropy, "1") PLAIN(mq_getattr, ".p") PLAIN(mq_setattr, ".pp")
PLAIN(mq_send, ".2") PLAIN(mq_timedsend, ".2..p") PLAIN(mq_receive, ".2.p")
PLAIN(mq_timedreceive, ".2.pp") PLAIN(msgsnd, ".P") PLAIN(msgrcv, ".P") PLAIN(semop, ".P")
PLAIN(semtimedop, ".P.p") PLAIN(semctl, "...P") PLAIN(shmctl, "..p") PLAIN(msgctl, "..p")

PLAIN(socketpair, "...p") PLAIN(bind, ".p") THIN(connect, ".p") PLAIN(accept, ".pp")
THIN(accept4, ".pp") THIN(getsockname, ".pp") THIN(getpeername, ".pp") PLAIN(getsockopt, "...Pp")
PLAIN(setsockopt, "...4")

THIN(poll, "b") THIN(__poll_chk, "b") PLAIN(ppoll, "b..m") PLAIN(__ppoll_chk, "b..m")
THIN(select, ".pppp") PLAIN(pselect, ".ppp.m") REPEATABLE(epoll_ctl, "...p")
REPEATABLE(epoll_wait, ".C") PLAIN(epoll_pwait, ".C..m") PLAIN(epoll_pwait2, ".C.pm")

PLAIN(wait, "p") THIN(waitpid, ".p") PLAIN(wait3, "p.p") PLAIN(wait4, ".p.p") PLAIN(waitid, "..p")
THIN(getrusage, ".p") PLAIN(times, "p") PLAIN(uname, "p") PLAIN(sysinfo, "p")
PLAIN_64(getrlimit, ".p") PLAIN_64(setrlimit, ".p") PLAIN_64(prlimit, "..pp") PLAIN(prctl, ".p")
PLAIN(sched_getaffinity, "..1") PLAIN(sched_setaffinity, "..1") PLAIN(pthread_getaffinity_np, "..1")
PLAIN(pthread_setaffinity_np, "..1") PLAIN(pthread_setname_np, ".s") PLAIN(pthread_getname_np, ".2")
PLAIN(getgroups, ".P") PLAIN(getresuid, "ppp") PLAIN(getresgid, "ppp") PLAIN(getcpu, "pp")
PLAIN(sched_getparam, ".p") PLAIN(sched_setparam, ".p") PLAIN(sched_setscheduler, "..p")
PLAIN(pthread_setschedparam, "..p") PLAIN(capget, "pp") PLAIN(capset, "pp")
PLAIN(clock_getres, ".p") PLAIN(timer_gettime, ".p") PLAIN(thrd_sleep, "pp") THIN(nanosleep, "pp")
THIN(clock_nanosleep, "..pp") PLAIN(getitimer, ".p") PLAIN(setitimer, ".pp")
PLAIN(timer_settime, "..pp") PLAIN(timerfd_settime, "..pp") PLAIN(timerfd_gettime, ".p")
PLAIN(sigwait, "p") PLAIN(sigwaitinfo, "pp") PLAIN(sigtimedwait, "ppp") PLAIN(sigpending, "p")

// glibc aborts if a futex wait finds its page gone. Waking needs no page, or fails harmlessly.
PLAIN(pthread_clockjoin_np, "...p") PLAIN(pthread_mutex_timedlock, "pp")
PLAIN(pthread_mutex_clocklock, "p.p") THIN(pthread_cond_wait, "pp")
THIN(pthread_cond_timedwait, "ppp") THIN(pthread_cond_clockwait, "pp.p")
THIN(pthread_cond_signal, "p") THIN(pthread_cond_broadcast, "p") PLAIN(pthread_cond_destroy, "p")
THIN(pthread_rwlock_rdlock, "p") THIN(pthread_rwlock_wrlock, "p")
PLAIN(pthread_rwlock_timedrdlock, "pp") PLAIN(pthread_rwlock_timedwrlock, "pp")
PLAIN(pthread_rwlock_clockrdlock, "p.p") PLAIN(pthread_rwlock_clockwrlock, "p.p")
THIN(pthread_barrier_wait, "p") PLAIN(pthread_barrier_destroy, "p") PLAIN(pthread_once, "p")
PLAIN(pthread_timedjoin_np, "..p") THIN(sem_wait, "p") THIN(sem_timedwait, "pp")
THIN(sem_clockwait, "p.p") PLAIN(mtx_lock, "p") PLAIN(mtx_timedlock, "pp") PLAIN(cnd_wait, "pp")
PLAIN(cnd_timedwait, "ppp") PLAIN(cnd_signal, "p") PLAIN(cnd_broadcast, "p") PLAIN(call_once, "p")

// These need no pin, and are hooked only because they are frequent.
THIN_64(lseek, "") THIN(isatty, "") THIN(getpid, "") THIN(sched_yield, "")
    // clang-format on

    // No pin: the engine reads the clock under its lock, perhaps on a stack in a managed block.
    HOOK(int, clock_gettime, (clockid_t clock, timespec* time)) {
  if (!is_managed(time)) [[likely]] {
    return UNTRAPPED(clock_gettime)(clock, time);
  }
  timespec on_stack{};
  const int result = UNTRAPPED(clock_gettime)(clock, &on_stack);
  if (result == 0) *time = on_stack;
  return result;
}

// These need no pin either, and pass the trap by only if their object is not managed.
#define HOOK_ON_OBJECT(result, name)                                          \
  HOOK(result, name, (void* object)) {                                        \
    return is_managed(object) ? NEXT(name)(object) : UNTRAPPED(name)(object); \
  }
HOOK_ON_OBJECT(int, pthread_mutex_unlock)
HOOK_ON_OBJECT(void*, readdir)
HOOK_ON_OBJECT(void*, readdir64)

// Python's locks are semaphores, and waking a private one needs no page. glibc marks one that is
// shared in the word after its count.
HOOK(int, sem_post, (int* semaphore)) {
  const bool needs_page = is_managed(semaphore) && semaphore[2] != 0;
  return needs_page ? NEXT(sem_post)(semaphore) : UNTRAPPED(sem_post)(semaphore);
}

// libc has every thread make this call, even one that is serving a fault.
HOOK(int, setgroups, (size_t count, const gid_t* groups)) {
  const Pins pins(groups, std::min(count * sizeof *groups, kMaxPinnedPerArgument));
  return NEXT(setgroups)(count, groups);
}

HOOK(int, pthread_mutex_lock, (pthread_mutex_t * mutex)) {
  if (!is_managed(mutex)) [[likely]] {
    return UNTRAPPED(pthread_mutex_lock)(mutex);
  }
  if (pages_all_memory()) return NEXT(pthread_mutex_lock)(mutex);
  if (const int result = pthread_mutex_trylock(mutex); result != EBUSY) return result;
  const Pins pins(mutex, sizeof(pthread_mutex_t));
  return NEXT(pthread_mutex_lock)(mutex);
}

}  // namespace ebbtide::preload
