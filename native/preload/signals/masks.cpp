#include "preload/signals/masks.hpp"

#include <cstring>
#include <utility>

#include "preload/signals/frames.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kSegvSubstitute = SIGSTKFLT;  // see HandlerMask

thread_local constinit bool segv_seems_blocked = false;  // only for what the program reads back
thread_local constinit bool handles_crash = false;       // stale after a jump out of the handler
thread_local constinit std::optional<KernelMask> wait_mask;

}  // namespace

int change_mask(MaskSetter next, int how, const sigset_t* mask, sigset_t* old) {
  const bool seemed_blocked = segv_seems_blocked;
  const bool given = mask != nullptr;
  const bool has_segv = given && sigismember(mask, SIGSEGV) == 1;
  sigset_t previous{};
  const int result = next(how, MaskWithoutSegv(mask).get(), &previous);
  if (result != 0) return result;
  if (given && (how == SIG_SETMASK || has_segv))
    segv_seems_blocked = has_segv && how != SIG_UNBLOCK;
  if (has_segv && how == SIG_UNBLOCK) handles_crash = false;
  if (seemed_blocked && has_job()) sigaddset(&previous, SIGSEGV);
  if (old != nullptr) *old = previous;
  return 0;
}

// This copies only the part that the kernel reads, since a caller of syscall() may have no more.
MaskWithoutSegv::MaskWithoutSegv(const sigset_t* mask) : given_(mask != nullptr) {
  if (!given_) return;
  std::memcpy(&copy_, mask, sizeof(KernelMask));
  sigdelset(&copy_, SIGSEGV);
}

WaitMask::WaitMask(const sigset_t* mask) : MaskWithoutSegv(mask) {
  if (mask != nullptr) wait_mask = kernel_part(*mask);
}

WaitMask::~WaitMask() { wait_mask.reset(); }

KernelMask mask_at_arrival(const ucontext_t& context) {
  const KernelMask shown = kernel_part(context.uc_sigmask);
  return interrupted_a_system_call(context) ? std::exchange(wait_mask, std::nullopt).value_or(shown)
                                            : shown;
}

void unblock_inherited_segv() {
  segv_seems_blocked = (sys::unblock_signals(mask_of(SIGSEGV)) & mask_of(SIGSEGV)) != 0;
}

HandlerMask::HandlerMask(int signal, KernelMask mask)
    : handled_crash_(handles_crash),
      segv_seemed_blocked_(segv_seems_blocked),
      wait_mask_(std::exchange(wait_mask, std::nullopt)) {
  if (signal == SIGSEGV) {
    handles_crash = (mask & mask_of(SIGSEGV)) != 0;
    if (handles_crash) mask |= mask_of(kSegvSubstitute);
  }
  sys::set_signal_mask(mask & ~mask_of(SIGSEGV));
}

HandlerMask::~HandlerMask() {
  handles_crash = handled_crash_;
  segv_seems_blocked = segv_seemed_blocked_;
  wait_mask = wait_mask_;
}

bool HandlerMask::is_handling_crash(const sigset_t& interrupted) {
  return handles_crash && (kernel_part(interrupted) & mask_of(kSegvSubstitute)) != 0;
}

}  // namespace ebbtide::preload
