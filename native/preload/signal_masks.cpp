#include "preload/signal_masks.hpp"

#include <pthread.h>
#include <sys/syscall.h>

#include <cstring>
#include <ctime>
#include <utility>

#include "preload/hook.hpp"
#include "preload/process.hpp"
#include "preload/report.hpp"
#include "preload/signal_frames.hpp"
#include "preload/threads.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kStandIn = SIGSTKFLT;

thread_local constinit bool believes_blocked = false;  // only for what the program reads back
thread_local constinit bool handles_crash = false;     // stale after a jump out of the handler
thread_local constinit std::optional<KernelMask> wait_mask;

KernelMask change_mask(int how, KernelMask mask) {
  KernelMask old = 0;
  sys::call(SYS_rt_sigprocmask, how, &mask, &old, sizeof mask);
  return old;
}

using SetMask = int (*)(int, const sigset_t*, sigset_t*);

int set_mask(SetMask next, int how, const sigset_t* mask, sigset_t* old) {
  const bool believed = believes_blocked;
  const bool given = mask != nullptr;
  const bool named = given && sigismember(mask, SIGSEGV) == 1;
  sigset_t previous{};
  const int result = next(how, OpenMask(mask).get(), &previous);
  if (result != 0) return result;
  if (given && (how == SIG_SETMASK || named)) believes_blocked = named && how != SIG_UNBLOCK;
  if (named && how == SIG_UNBLOCK) handles_crash = false;
  if (believed && job_reference() != nullptr) sigaddset(&previous, SIGSEGV);
  if (old != nullptr) *old = previous;
  return 0;
}

int without_segv(int mask) { return mask & ~static_cast<int>(mask_of(SIGSEGV)); }

// libc runs callbacks on threads of its own, and a timer's with every signal blocked. A callback
// has no argument to spare, so each distinct function gets an entry point of its own.
using Callback = void (*)(sigval);
constexpr std::size_t kMaxCallbacks = 64;
std::array<std::atomic<Callback>, kMaxCallbacks> callbacks;

template <std::size_t kIndex>
void enter_callback(sigval value) {
  change_mask(SIG_UNBLOCK, mask_of(SIGSEGV));
  register_thread();
  callbacks[kIndex].load()(value);
}

// Null if all are taken.
Callback entry_for(Callback callback) {
  static constexpr auto kEntries = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&enter_callback<kIndex>...};
  }(std::make_index_sequence<kMaxCallbacks>{});
  for (std::size_t index = 0; index < kMaxCallbacks; ++index) {
    Callback found = nullptr;
    if (callbacks[index].compare_exchange_strong(found, callback) || found == callback) {
      return kEntries[index];
    }
  }
  return nullptr;
}

// Calls `request` with a copy of the event that names our entry point.
template <class Request>
int with_own_callback(const sigevent* event, int refusal, Request request) {
  if (event == nullptr || !is_in_job()) return request(event);
  sigevent copy = *event;
  if (copy.sigev_notify == SIGEV_THREAD) {
    copy.sigev_notify_function = entry_for(event->sigev_notify_function);
    if (copy.sigev_notify_function == nullptr) {
      static std::atomic<bool> said;
      say_once(said,
               "refused a SIGEV_THREAD callback: a process may have 64 different ones for its "
               "timers and message queues.");
      return fail(refusal);
    }
  }
  return request(&copy);
}

}  // namespace

KernelMask kernel_part(const sigset_t& mask) {
  KernelMask bits = 0;
  std::memcpy(&bits, &mask, sizeof bits);
  return bits;
}

void set_kernel_part(sigset_t& mask, KernelMask bits) { std::memcpy(&mask, &bits, sizeof bits); }

KernelMask set_kernel_mask(KernelMask mask) { return change_mask(SIG_SETMASK, mask); }
KernelMask block_signals(KernelMask mask) { return change_mask(SIG_BLOCK, mask); }

// Only the part that the kernel reads, which is all that syscall() is given.
OpenMask::OpenMask(const sigset_t* mask) : given_(mask != nullptr) {
  if (!given_) return;
  std::memcpy(&copy_, mask, sizeof(KernelMask));
  sigdelset(&copy_, SIGSEGV);
}

WaitMask::WaitMask(const sigset_t* mask) : OpenMask(mask) {
  if (mask != nullptr) wait_mask = kernel_part(*mask);
}

WaitMask::~WaitMask() { wait_mask.reset(); }

KernelMask mask_at_arrival(const ucontext_t& context) {
  const KernelMask shown = kernel_part(context.uc_sigmask);
  return ended_a_call(context) ? std::exchange(wait_mask, std::nullopt).value_or(shown) : shown;
}

void open_inherited_mask() {
  believes_blocked = (change_mask(SIG_UNBLOCK, mask_of(SIGSEGV)) & mask_of(SIGSEGV)) != 0;
}

HandlerMask::HandlerMask(int signal, KernelMask mask)
    : handled_crash_(handles_crash),
      believed_blocked_(believes_blocked),
      wait_mask_(std::exchange(wait_mask, std::nullopt)) {
  if (signal == SIGSEGV) {
    handles_crash = (mask & mask_of(SIGSEGV)) != 0;
    if (handles_crash) mask |= mask_of(kStandIn);
  }
  set_kernel_mask(mask & ~mask_of(SIGSEGV));
}

HandlerMask::~HandlerMask() {
  handles_crash = handled_crash_;
  believes_blocked = believed_blocked_;
  wait_mask = wait_mask_;
}

bool HandlerMask::is_crash_in_hand(const sigset_t& interrupted) {
  return handles_crash && (kernel_part(interrupted) & mask_of(kStandIn)) != 0;
}

HOOK(int, sigprocmask, (int how, const sigset_t* mask, sigset_t* old)) {
  return set_mask(NEXT(sigprocmask), how, mask, old);
}
HOOK(int, pthread_sigmask, (int how, const sigset_t* mask, sigset_t* old)) {
  return set_mask(NEXT(pthread_sigmask), how, mask, old);
}
HOOK(int, sigblock, (int mask)) { return NEXT(sigblock)(without_segv(mask)); }
HOOK(int, sigsetmask, (int mask)) { return NEXT(sigsetmask)(without_segv(mask)); }
HOOK(int, sighold, (int signal)) { return signal == SIGSEGV ? 0 : NEXT(sighold)(signal); }
HOOK(int, sigsuspend, (const sigset_t* mask)) { return NEXT(sigsuspend)(WaitMask(mask).get()); }
HOOK(int, pthread_attr_setsigmask_np, (pthread_attr_t * attributes, const sigset_t* mask)) {
  return NEXT(pthread_attr_setsigmask_np)(attributes, OpenMask(mask).get());
}

HOOK(int, timer_create, (clockid_t clock, const sigevent* event, timer_t* timer)) {
  return with_own_callback(
      event, EAGAIN, [&](const sigevent* own) { return NEXT(timer_create)(clock, own, timer); });
}
HOOK(int, mq_notify, (int queue, const sigevent* event)) {
  return with_own_callback(event, ENOMEM,
                           [&](const sigevent* own) { return NEXT(mq_notify)(queue, own); });
}

}  // namespace ebbtide::preload
