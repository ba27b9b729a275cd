#include "platform/signals.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#include <cstring>
#include <ctime>

#include "platform/files.hpp"
#include "platform/process.hpp"

namespace ebbtide {

KernelMask kernel_part(const sigset_t& mask) {
  KernelMask bits = 0;
  std::memcpy(&bits, &mask, sizeof bits);
  return bits;
}

void set_kernel_part(sigset_t& mask, KernelMask bits) { std::memcpy(&mask, &bits, sizeof bits); }

}  // namespace ebbtide

namespace ebbtide::sys {
namespace {

KernelMask change_mask(int how, KernelMask mask) {
  if (how != SIG_UNBLOCK) mask &= ~mask_of(SIGSYS);
  KernelMask old = 0;
  call(SYS_rt_sigprocmask, how, &mask, &old, sizeof mask);
  return old;
}

}  // namespace

KernelMask set_signal_mask(KernelMask mask) { return change_mask(SIG_SETMASK, mask); }
KernelMask block_signals(KernelMask mask) { return change_mask(SIG_BLOCK, mask); }
KernelMask unblock_signals(KernelMask mask) { return change_mask(SIG_UNBLOCK, mask); }

std::optional<KernelAction> signal_action(int signal) {
  KernelAction action{};
  if (call(SYS_rt_sigaction, signal, nullptr, &action, sizeof action.mask) < 0) return std::nullopt;
  return action;
}

void set_signal_action(int signal, const KernelAction& action) {
  call(SYS_rt_sigaction, signal, &action, nullptr, sizeof action.mask);
}

void raise_signal(int signal) { call(SYS_tkill, thread_id(), signal); }

void raise_signal(int signal, const siginfo_t& info) {
  call(SYS_rt_tgsigqueueinfo, process_id(), thread_id(), signal, &info);
}

void signal_main_thread(int signal, void* value) {
  siginfo_t info{};
  info.si_signo = signal;
  info.si_code = SI_TIMER;
  info.si_value.sival_ptr = value;
  call(SYS_rt_tgsigqueueinfo, process_id(), process_id(), signal, &info);
}

KernelMask pending_signals() {
  KernelMask pending = 0;
  call(SYS_rt_sigpending, &pending, sizeof pending);
  return pending;
}

std::optional<KernelMask> signals_blocked_by_main_thread() {
  constexpr int kBlockedField = 32, kHandledField = 34;
  const ProcessFields fields;
  // gVisor gives 0 for both.
  return fields.number(kHandledField).value_or(0) != 0 ? fields.number(kBlockedField)
                                                       : std::nullopt;
}

bool restarts_only_on_request(long number, long first, long second) {
  switch (number) {
    case SYS_read:
    case SYS_readv:
    case SYS_preadv2:
    case SYS_write:
    case SYS_writev:
    case SYS_pwritev2:
    case SYS_sendfile: {
      const std::optional<FileStatus> file = file_status(static_cast<int>(first));
      return file && !S_ISREG(file->st_mode) && !S_ISBLK(file->st_mode);
    }
    case SYS_futex: {
      const int command = static_cast<int>(second) & FUTEX_CMD_MASK;
      return command == FUTEX_WAIT || command == FUTEX_WAIT_BITSET;
    }
    case SYS_fcntl:
      return static_cast<int>(second) == F_SETLKW || static_cast<int>(second) == F_OFD_SETLKW;
#ifdef SYS_open
    case SYS_open:
#endif
    case SYS_openat:
    case SYS_ioctl:
    case SYS_flock:
    case SYS_wait4:
    case SYS_waitid:
    case SYS_accept:
    case SYS_accept4:
    case SYS_connect:
    case SYS_recvfrom:
    case SYS_recvmsg:
    case SYS_recvmmsg:
    case SYS_sendto:
    case SYS_sendmsg:
    case SYS_sendmmsg:
    case SYS_splice:
    case SYS_tee:
    case SYS_vmsplice:
    case SYS_mq_timedreceive:
    case SYS_mq_timedsend: return true;
    default: return false;
  }
}

stack_t signal_stack() {
  stack_t stack{};
  call(SYS_sigaltstack, nullptr, &stack);
  return stack;
}

void set_signal_stack(const stack_t& stack) { gate(SYS_sigaltstack, &stack, nullptr); }

std::optional<int> start_thread_timer(int signal, void* value, Nanoseconds period) {
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = signal;
  event.sigev_value.sival_ptr = value;
  event._sigev_un._tid = static_cast<pid_t>(thread_id());
  int timer = 0;
  if (call(SYS_timer_create, CLOCK_THREAD_CPUTIME_ID, &event, &timer) < 0) return std::nullopt;
  const timespec every{period / kSecond, period % kSecond};
  const itimerspec setting{every, every};
  call(SYS_timer_settime, timer, 0, &setting, nullptr);
  return timer;
}

void delete_timer(int timer) { call(SYS_timer_delete, timer); }

}  // namespace ebbtide::sys
