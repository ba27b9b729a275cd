#include "preload/signals/masks.hpp"

#include <array>
#include <atomic>
#include <bit>
#include <utility>

#include "preload/signals/frames.hpp"
#include "preload/support/dispatch.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kCrashSubstitute = SIGSTKFLT;  // see HandlerMask

// Both are stale after a jump that restores a mask, so neither alone may turn a crash into a death.
thread_local constinit KernelMask seems_blocked = 0;
thread_local constinit KernelMask handles_crashes = 0;
thread_local constinit std::optional<KernelMask> wait_mask;
// The mask from before the wait, while put_back_wait_mask() keeps it from being restored.
thread_local constinit std::optional<KernelMask> mask_after_wait;

thread_local constinit std::atomic<KernelMask> last_set{0};
constinit std::atomic<const std::atomic<KernelMask>*> last_set_by_main_thread{nullptr};

// One for each reserved signal. Its number is 0 if none is held.
thread_local constinit std::array<siginfo_t, std::popcount(kReservedSignals)> held{};

KernelMask changed(KernelMask before, int how, KernelMask mask) {
  if (how == SIG_SETMASK) return mask;
  return how == SIG_BLOCK ? before | mask : before & ~mask;
}

// The engine's changes are left out, and those of a vfork child, which shares these variables.
void record_change(KernelMask before, int how, KernelMask mask) {
  if ((before & kFaultSignals) == 0 && !is_vfork_child()) last_set = changed(before, how, mask);
}

// Gives nothing if the wait's mask is no longer in force, as when a trap has ended its call.
std::optional<KernelMask> take_mask_after_wait(KernelMask current) {
  const std::optional<KernelMask> after = std::exchange(mask_after_wait, std::nullopt);
  const bool is_in_force =
      wait_mask && ((*wait_mask ^ current) & ~(kReservedSignals | kUnblockable)) == 0;
  return is_in_force ? after : std::nullopt;
}

}  // namespace

int change_mask(MaskSetter next, int how, const sigset_t* mask, sigset_t* old) {
  const KernelMask seemed_blocked = seems_blocked;
  const KernelMask given = mask != nullptr ? kernel_part(*mask) : 0;
  const KernelMask named = given & kReservedSignals;
  sigset_t previous{};
  const int result = untrapped(next)(how, MaskWithoutReserved(mask).get(), &previous);
  if (result != 0) return result;
  if (mask != nullptr) {
    seems_blocked = changed(seemed_blocked, how, named);
    record_change(kernel_part(previous), how, given);
  }
  if (how == SIG_UNBLOCK) handles_crashes &= ~named;
  if (has_job()) set_kernel_part(previous, kernel_part(previous) | seemed_blocked);
  if (old != nullptr) *old = previous;
  // The loop is bounded, since a thread in the engine holds a SIGSYS again.
  for (std::size_t turn = 0; turn < held.size(); ++turn) {
    const std::optional<siginfo_t> info = take_unblocked_signal();
    if (info) sys::raise_signal(info->si_signo, *info);
  }
  return 0;
}

bool change_mask_in(ucontext_t& context, int how, KernelMask mask) {
  if (how != SIG_BLOCK && how != SIG_UNBLOCK && how != SIG_SETMASK) return false;
  const KernelMask before = kernel_part(context.uc_sigmask);
  // Only the engine blocks faults, and a libc function that it calls must leave them so.
  const KernelMask engines = before & kFaultSignals;
  set_kernel_part(context.uc_sigmask, (changed(before, how, mask) & ~kReservedSignals) | engines);
  if (engines != 0) return true;
  record_change(before, how, mask);
  seems_blocked = changed(seems_blocked, how, mask & kReservedSignals);
  if (how == SIG_UNBLOCK) handles_crashes &= ~mask;
  return true;
}

// This copies only the part that the kernel reads, since a caller of syscall() may have no more.
MaskWithoutReserved::MaskWithoutReserved(const sigset_t* mask) : given_(mask != nullptr) {
  if (!given_) return;
  set_kernel_part(copy_, kernel_part(*mask) & ~kReservedSignals);
}

WaitMask::WaitMask(const sigset_t* mask) : MaskWithoutReserved(mask) {
  if (mask != nullptr) wait_mask = kernel_part(*mask);
}

WaitMask::~WaitMask() {
  if (mask_after_wait) {  // no handler has run after all
    const KernelMask current = sys::block_signals(kAllButFaults);
    sys::set_signal_mask(take_mask_after_wait(current).value_or(current));
  }
  wait_mask.reset();
}

KernelMask mask_at_arrival(ucontext_t& context) {
  const KernelMask shown = kernel_part(context.uc_sigmask);
  const std::optional<KernelMask> after_wait = take_mask_after_wait(shown);
  if (after_wait) set_kernel_part(context.uc_sigmask, *after_wait);
  if (!after_wait && !interrupted_a_system_call(context)) return shown;
  return std::exchange(wait_mask, std::nullopt).value_or(shown);
}

void put_back_wait_mask(ucontext_t& context) {
  if (!wait_mask || mask_after_wait || !interrupted_a_system_call(context)) return;
  mask_after_wait = kernel_part(context.uc_sigmask);
  set_kernel_part(context.uc_sigmask, *wait_mask & ~kReservedSignals);
}

KernelMask blocked_by_main_thread() {
  const std::atomic<KernelMask>* mask = last_set_by_main_thread;
  return mask != nullptr ? mask->load() : ~KernelMask{0};
}

KernelMask seemingly_blocked() { return seems_blocked; }

void unblock_inherited_signals(KernelMask creators) {
  // A signal may be pending already, and comes as soon as it is unblocked.
  last_set = sys::block_signals(0);
  seems_blocked = (last_set | creators) & kReservedSignals;
  if (sys::thread_id() == sys::process_id()) last_set_by_main_thread = &last_set;
  sys::unblock_signals(kReservedSignals);
}

bool hold_if_blocked(const siginfo_t& info, const ucontext_t& context) {
  const KernelMask signal = mask_of(info.si_signo);
  const bool is_in_engine = (kernel_part(context.uc_sigmask) & kFaultSignals) != 0;
  if ((seems_blocked & signal) == 0 && !is_in_engine) return false;
  held[std::popcount(kReservedSignals & (signal - 1))] = info;
  return true;
}

std::optional<siginfo_t> take_unblocked_signal() {
  for (siginfo_t& entry : held) {
    if (entry.si_signo != 0 && (seems_blocked & mask_of(entry.si_signo)) == 0) {
      return std::exchange(entry, {});
    }
  }
  return std::nullopt;
}

void restart_masks_in_child() {
  held = {};
  last_set_by_main_thread = &last_set;
}

HandlerMask::HandlerMask(int signal, KernelMask mask)
    : handled_crashes_(handles_crashes),
      seemed_blocked_(seems_blocked),
      last_set_(last_set),
      wait_mask_(std::exchange(wait_mask, std::nullopt)) {
  if (is_reserved(signal)) {
    if ((mask & mask_of(kCrashSubstitute)) == 0) handles_crashes = 0;
    handles_crashes = (handles_crashes & ~mask_of(signal)) | (mask & mask_of(signal));
    if (handles_crashes != 0) mask |= mask_of(kCrashSubstitute);
  }
  sys::set_signal_mask(mask & ~kReservedSignals);
}

HandlerMask::~HandlerMask() {
  handles_crashes = handled_crashes_;
  seems_blocked = seemed_blocked_;
  last_set = last_set_;
  wait_mask = wait_mask_;
}

bool HandlerMask::is_handling_crash(int signal, const sigset_t& interrupted) {
  return (handles_crashes & mask_of(signal)) != 0 &&
         (kernel_part(interrupted) & mask_of(kCrashSubstitute)) != 0;
}

}  // namespace ebbtide::preload
