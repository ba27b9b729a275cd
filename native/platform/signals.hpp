// Signals as the kernel has them, without libc's filters or the preload's hooks. Every call is
// signal-safe.
#pragma once

#include <csignal>
#include <cstdint>
#include <optional>

#include "platform/system.hpp"

namespace ebbtide {

// A signal mask as the kernel takes it.
using KernelMask = std::uint64_t;
constexpr KernelMask mask_of(int signal) { return KernelMask{1} << (signal - 1); }

// glibc's own signals. Its setuid() waits until every thread has handled the second.
inline constexpr int kCancelSignal = 32, kSetuidSignal = 33;
inline constexpr KernelMask kUnblockable = mask_of(SIGKILL) | mask_of(SIGSTOP);
inline constexpr KernelMask kFaultSignals = mask_of(SIGSEGV) | mask_of(SIGBUS);
// The signals that the preload needs for itself. The kernel kills a thread that causes one while
// blocking it. So faults are blocked only where nothing can cause them, and SIGSYS never is.
inline constexpr KernelMask kReservedSignals = kFaultSignals | mask_of(SIGSYS);
constexpr bool is_reserved(int signal) {
  return signal >= 1 && signal <= 64 && (kReservedSignals & mask_of(signal)) != 0;
}
inline constexpr KernelMask kAllButFaults =
    ~(kUnblockable | kReservedSignals | mask_of(kSetuidSignal));

// The start of libc's larger set. The mask in a signal's context has only this part.
KernelMask kernel_part(const sigset_t& mask);
void set_kernel_part(sigset_t& mask, KernelMask bits);

// What rt_sigaction takes, on x86-64 and AArch64 alike.
struct KernelAction {
  sighandler_t handler;
  unsigned long flags;
  void (*restorer)();
  KernelMask mask;
};

}  // namespace ebbtide

namespace ebbtide::sys {

// These change the calling thread's mask, and return the one that it had. They leave out SIGSYS.
KernelMask set_signal_mask(KernelMask mask);
KernelMask block_signals(KernelMask mask);
KernelMask unblock_signals(KernelMask mask);

std::optional<KernelAction> signal_action(int signal);
void set_signal_action(int signal, const KernelAction& action);

// These send a signal to the calling thread. The second delivers `info` as it is.
void raise_signal(int signal);
void raise_signal(int signal, const siginfo_t& info);
// The code in `info` must be negative. False if the kernel refuses it.
bool signal_main_thread(const siginfo_t& info);

// The calling thread's alternate signal stack. Its size is 0 if there is none.
stack_t signal_stack();
// It does not even read errno, which a thread made by clone() may lack.
void set_signal_stack(const stack_t& stack);

// Sends the calling thread a signal that carries `value` each time that it has used another
// `period` of processor time. Returns the timer's id. A fork or an exec does not pass it on.
std::optional<int> start_thread_timer(int signal, void* value, Nanoseconds period);
void delete_timer(int timer);

}  // namespace ebbtide::sys
