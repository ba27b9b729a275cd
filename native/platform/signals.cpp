#include "platform/signals.hpp"

#include <sys/syscall.h>

#include <cstring>
#include <ctime>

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

bool signal_main_thread(const siginfo_t& info) {
  return call(SYS_rt_tgsigqueueinfo, process_id(), process_id(), info.si_signo, &info) == 0;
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
