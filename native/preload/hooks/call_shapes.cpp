#include "preload/hooks/call_shapes.hpp"

#include <fcntl.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>

#include <array>

#include "preload/hooks/call_numbers.hpp"

namespace ebbtide::preload {
namespace {

constexpr const char* kUnknown = "??????";

#ifdef __x86_64__

struct KnownCall {
  long number;
  const char* shape;
};

// clang-format off
constexpr KnownCall kWithPointers[] = {
    // Transfers.
    {SYS_read, ".t"}, {SYS_write, ".t"}, {SYS_pread64, ".t"}, {SYS_pwrite64, ".t"},
    {SYS_readv, ".i"}, {SYS_writev, ".i"}, {SYS_preadv, ".i"}, {SYS_pwritev, ".i"},
    {SYS_preadv2, ".i"}, {SYS_pwritev2, ".i"}, {SYS_vmsplice, ".i"}, {SYS_getrandom, "t"},
    {SYS_recvfrom, ".t..pp"}, {SYS_sendto, ".t..p"}, {SYS_recvmsg, ".h"}, {SYS_sendmsg, ".h"},
    {SYS_recvmmsg, ".H..p"}, {SYS_sendmmsg, ".H"}, {SYS_process_vm_readv, ".i.i"},
    {SYS_process_vm_writev, ".i.i"},
    // Files.
    {SYS_open, "s"}, {SYS_openat, ".s"}, {SYS_creat, "s"}, {SYS_stat, "sp"}, {SYS_lstat, "sp"},
    {SYS_fstat, ".p"}, {SYS_newfstatat, ".sp"}, {SYS_statx, ".s..p"}, {SYS_statfs, "sp"},
    {SYS_fstatfs, ".p"}, {SYS_access, "s"}, {SYS_faccessat, ".s"}, {SYS_truncate, "s"},
    {SYS_getdents, ".2"}, {SYS_getdents64, ".2"}, {SYS_getcwd, "1"}, {SYS_chdir, "s"},
    {SYS_chroot, "s"}, {SYS_rename, "ss"}, {SYS_renameat, ".s.s"}, {SYS_renameat2, ".s.s"},
    {SYS_mkdir, "s"}, {SYS_mkdirat, ".s"}, {SYS_rmdir, "s"}, {SYS_link, "ss"}, {SYS_linkat, ".s.s"},
    {SYS_unlink, "s"}, {SYS_unlinkat, ".s"}, {SYS_symlink, "ss"}, {SYS_symlinkat, "s.s"},
    {SYS_readlink, "s2"}, {SYS_readlinkat, ".s3"}, {SYS_chmod, "s"}, {SYS_fchmodat, ".s"},
    {SYS_chown, "s"}, {SYS_lchown, "s"}, {SYS_fchownat, ".s"}, {SYS_mknod, "s"},
    {SYS_mknodat, ".s"}, {SYS_utime, "sp"}, {SYS_utimes, "sp"}, {SYS_futimesat, ".sp"},
    {SYS_utimensat, ".sp"}, {SYS_setxattr, "ss3"}, {SYS_lsetxattr, "ss3"}, {SYS_fsetxattr, ".s3"},
    {SYS_getxattr, "ss3"}, {SYS_lgetxattr, "ss3"}, {SYS_fgetxattr, ".s3"}, {SYS_listxattr, "s2"},
    {SYS_llistxattr, "s2"}, {SYS_flistxattr, ".2"}, {SYS_removexattr, "ss"},
    {SYS_lremovexattr, "ss"}, {SYS_fremovexattr, ".s"}, {SYS_name_to_handle_at, ".spp"},
    {SYS_open_by_handle_at, ".p"}, {SYS_inotify_add_watch, ".s"}, {SYS_memfd_create, "s"},
    {SYS_sendfile, "..p"}, {SYS_splice, ".p.p"}, {SYS_copy_file_range, ".p.p"}, {SYS_pipe, "p"},
    {SYS_pipe2, "p"}, {SYS_fcntl, "..p"},
    // Sockets and waiting.
    {SYS_socketpair, "...p"}, {SYS_bind, ".p"}, {SYS_connect, ".p"}, {SYS_accept, ".pp"},
    {SYS_accept4, ".pp"}, {SYS_getsockname, ".pp"}, {SYS_getpeername, ".pp"},
    {SYS_setsockopt, "...4"}, {SYS_getsockopt, "...lp"}, {SYS_poll, "b"}, {SYS_ppoll, "b.pm"},
    {SYS_select, ".nnnp"}, {SYS_pselect6, ".nnnpM"}, {SYS_epoll_ctl, "...p"},
    {SYS_epoll_wait, ".C"}, {SYS_epoll_pwait, ".C..m"}, {SYS_io_pgetevents, "...?pM"},
    {kIoUringEnter, "....x"},
    // Time and signals.
    {SYS_time, "p"}, {SYS_gettimeofday, "pp"}, {SYS_times, "p"}, {SYS_clock_gettime, ".p"},
    {SYS_clock_getres, ".p"}, {SYS_nanosleep, "pp"}, {SYS_clock_nanosleep, "..pp"},
    {SYS_getitimer, ".p"}, {SYS_setitimer, ".pp"}, {SYS_timer_create, ".pp"},
    {SYS_timer_settime, "..pp"}, {SYS_timer_gettime, ".p"}, {SYS_timerfd_settime, "..pp"},
    {SYS_timerfd_gettime, ".p"}, {SYS_rt_sigpending, "p"}, {SYS_rt_sigtimedwait, "ppp"},
    {SYS_rt_sigqueueinfo, "..p"}, {SYS_rt_tgsigqueueinfo, "...p"}, {SYS_rt_sigsuspend, "m"},
    {SYS_signalfd, ".p"}, {SYS_signalfd4, ".p"},
    // Processes.
    {SYS_wait4, ".p.p"}, {SYS_waitid, "..p.p"}, {SYS_uname, "P"}, {SYS_sysinfo, "p"},
    {SYS_getrusage, ".p"}, {SYS_getrlimit, ".p"}, {SYS_setrlimit, ".p"}, {SYS_prlimit64, "..pp"},
    {SYS_getgroups, ".a"}, {SYS_setgroups, ".a"}, {SYS_getresuid, "ppp"}, {SYS_getresgid, "ppp"},
    {SYS_capget, "pp"}, {SYS_capset, "pp"}, {SYS_getcpu, "pp"}, {SYS_sched_setparam, ".p"},
    {SYS_sched_getparam, ".p"}, {SYS_sched_setscheduler, "..p"}, {SYS_sched_rr_get_interval, ".p"},
    {SYS_sched_setaffinity, "..1"}, {SYS_sched_getaffinity, "..1"}, {SYS_sched_setattr, ".P"},
    {SYS_sched_getattr, ".2"}, {SYS_set_tid_address, "w"}, {SYS_set_robust_list, "W"},
    {SYS_get_robust_list, ".pp"}, {SYS_rseq, "W"}, {SYS_arch_prctl, ".p"}, {SYS_prctl, ".xx??"},
    {SYS_seccomp, "..x"}, {SYS_bpf, ".x"}, {SYS_keyctl, ".xxxx"}, {SYS_ptrace, "...x"},
    {SYS_ioctl, "..r"},
    // Messages and semaphores.
    {SYS_mq_open, "s..p"}, {SYS_mq_unlink, "s"}, {SYS_mq_timedsend, ".2..p"},
    {SYS_mq_timedreceive, ".2.pp"}, {SYS_mq_notify, ".x"}, {SYS_mq_getsetattr, ".pp"},
    {SYS_msgsnd, ".q"}, {SYS_msgrcv, ".q"}, {SYS_msgctl, "..p"}, {SYS_semop, ".c"},
    {SYS_semtimedop, ".c.p"}, {SYS_semctl, "...?"}, {SYS_shmctl, "..p"},
    // Memory.
    {SYS_mincore, "..v"}, {SYS_mbind, "...4"}, {SYS_set_mempolicy, ".2"}, {SYS_get_mempolicy, "p2"},
    {SYS_move_pages, "..bbb"},
    // Newer calls.
    {kPidfdSendSignal, "..p"}, {kOpenat2, ".s3"}, {kFaccessat2, ".s"}, {kProcessMadvise, ".C"},
    {kEpollPwait2, ".C.pm"}, {kFutexWaitv, "x..p"}, {kFchmodat2, ".s"},
};

constexpr long kWithoutPointers[] = {
    SYS_close, SYS_lseek, SYS_mmap, SYS_mprotect, SYS_munmap, SYS_brk, SYS_mremap, SYS_msync,
    SYS_madvise, SYS_mlock, SYS_mlock2, SYS_munlock, SYS_mlockall, SYS_munlockall,
    SYS_pkey_mprotect, SYS_shmget, SYS_shmat, SYS_shmdt, SYS_dup, SYS_dup2, SYS_dup3, SYS_flock,
    SYS_fsync, SYS_fdatasync, SYS_sync, SYS_syncfs, SYS_sync_file_range, SYS_ftruncate,
    SYS_fallocate, SYS_fadvise64, SYS_readahead, SYS_fchdir, SYS_fchmod, SYS_fchown, SYS_umask,
    SYS_tee, SYS_socket, SYS_shutdown, SYS_listen, SYS_epoll_create, SYS_epoll_create1, SYS_eventfd,
    SYS_eventfd2, SYS_timerfd_create, SYS_inotify_init, SYS_inotify_init1, SYS_inotify_rm_watch,
    SYS_rt_sigreturn, SYS_restart_syscall, SYS_pause, SYS_alarm, SYS_kill, SYS_tkill, SYS_tgkill,
    SYS_timer_getoverrun, SYS_timer_delete, SYS_exit, SYS_exit_group, SYS_sched_yield,
    SYS_sched_getscheduler, SYS_sched_get_priority_max, SYS_sched_get_priority_min, SYS_membarrier,
    SYS_getpid, SYS_getppid, SYS_gettid, SYS_getuid, SYS_geteuid, SYS_getgid, SYS_getegid,
    SYS_setuid, SYS_setgid, SYS_setreuid, SYS_setregid, SYS_setresuid, SYS_setresgid, SYS_setpgid,
    SYS_getpgid, SYS_getpgrp, SYS_setsid, SYS_getsid, SYS_getpriority, SYS_setpriority, SYS_unshare,
    SYS_setns, SYS_semget, SYS_msgget, kPidfdOpen, kCloseRange,
};
// clang-format on

constexpr auto kShapes = [] {
  std::array<const char*, 512> shapes{};
  shapes.fill(kUnknown);
  for (const KnownCall& call : kWithPointers) shapes[call.number] = call.shape;
  for (const long number : kWithoutPointers) shapes[number] = "";
  return shapes;
}();

#else

constexpr std::array<const char*, 0> kShapes{};  // no call is trapped

#endif

// These options point to a filter's program.
bool attaches_filter(const Words& words) {
  const auto option = static_cast<int>(words[2]);
  return static_cast<int>(words[1]) == SOL_SOCKET &&
         (option == SO_ATTACH_FILTER || option == SO_ATTACH_REUSEPORT_CBPF);
}

// The requests that terminals, pipes and sockets have in common. They hold no pointers.
bool is_common_request(unsigned request) { return request >= TCGETS && request <= FIOASYNC; }

}  // namespace

std::string_view shape_of_call(long number, const Words& words) {
  if (number == SYS_setsockopt && attaches_filter(words)) return "...x";
  if (number == SYS_ioctl && is_common_request(words[1])) return "..p";
  if (number == SYS_prctl) {
    // These are frequent, and their other arguments are stale registers.
    const auto option = static_cast<int>(words[0]);
    if (option == PR_SET_NAME || option == PR_GET_NAME) return ".p";
    if (option == kNameMapping) return "....s";
  }
  return static_cast<std::size_t>(number) < kShapes.size() ? kShapes[number] : kUnknown;
}

}  // namespace ebbtide::preload
