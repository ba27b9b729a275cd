#include "platform/waits.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <algorithm>
#include <array>
#include <csignal>

#include "platform/files.hpp"

namespace ebbtide::sys {
namespace {

// clang-format off
constexpr std::array kSleeps{
#ifdef __x86_64__
    SYS_pause, SYS_select,
#endif
    SYS_restart_syscall, SYS_ppoll, SYS_pselect6, SYS_rt_sigsuspend, SYS_clock_nanosleep};
constexpr std::array kRestartable{
#ifdef __x86_64__
    SYS_open,
#endif
    SYS_openat, SYS_ioctl, SYS_flock, SYS_wait4, SYS_waitid, SYS_accept, SYS_accept4, SYS_connect,
    SYS_recvfrom, SYS_recvmsg, SYS_recvmmsg, SYS_sendto, SYS_sendmsg, SYS_sendmmsg, SYS_splice,
    SYS_tee, SYS_vmsplice, SYS_mq_timedreceive, SYS_mq_timedsend};
constexpr std::array kTransfers{
    SYS_read, SYS_readv, SYS_preadv2, SYS_write, SYS_writev, SYS_pwritev2, SYS_sendfile};
// clang-format on

bool can_block(int descriptor) {
  const std::optional<FileStatus> file = file_status(descriptor);
  return file && !S_ISREG(file->st_mode) && !S_ISBLK(file->st_mode) &&
         (open_flags(descriptor) & O_NONBLOCK) == 0;
}

bool is_restartable(long number, int first, int second) {
  const int futex_command = second & FUTEX_CMD_MASK;
  if (number == SYS_futex) return futex_command == FUTEX_WAIT || futex_command == FUTEX_WAIT_BITSET;
  if (number == SYS_fcntl) return second == F_SETLKW || second == F_OFD_SETLKW;
  if (std::ranges::count(kTransfers, number) != 0) return can_block(first);
  return std::ranges::count(kRestartable, number) != 0;
}

}  // namespace

Wait kind_of_wait(long number, long first, long second) {
  if (std::ranges::count(kSleeps, number) != 0) return Wait::kSleep;
  return is_restartable(number, static_cast<int>(first), static_cast<int>(second))
             ? Wait::kRestartable
             : Wait::kNone;
}

bool is_ended_by(Wait wait, unsigned long handler_flags) {
  return wait == Wait::kSleep || (wait == Wait::kRestartable && (handler_flags & SA_RESTART) == 0);
}

}  // namespace ebbtide::sys
