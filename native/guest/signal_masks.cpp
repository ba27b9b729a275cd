#include "guest/signal_masks.hpp"

#include <pthread.h>
#include <sys/syscall.h>

#include <cstring>
#include <ctime>
#include <utility>

#include "guest/guest.hpp"
#include "guest/hook.hpp"
#include "guest/report.hpp"
#include "guest/threads.hpp"

namespace ebbtide::guest {
namespace {

constexpr int kStandIn = SIGSTKFLT;

thread_local constinit bool believes_blocked = false;  // only for what the program reads back
thread_local constinit bool handles_crash = false;     // stale after a jump out of the handler

KernelMask kernel_mask(const sigset_t& mask) {
  KernelMask bits = 0;
  std::memcpy(&bits, &mask, sizeof bits);
  return bits;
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

void unblock_segv(KernelMask* old) {
  const KernelMask segv = mask_of(SIGSEGV);
  sys::call(SYS_rt_sigprocmask, SIG_UNBLOCK, &segv, old, sizeof segv);
}

// libc runs a timer's callback with every signal blocked. A callback has no argument to spare, so
// each distinct function gets an entry point of its own.
using Callback = void (*)(sigval);
constexpr std::size_t kMostCallbacks = 64;
std::array<std::atomic<Callback>, kMostCallbacks> callbacks;

template <std::size_t kIndex>
void enter_callback(sigval value) {
  unblock_segv(nullptr);
  attend_thread();
  callbacks[kIndex].load()(value);
}

// Null if all are taken.
Callback entry_for(Callback callback) {
  static constexpr auto kEntries = []<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return std::array{&enter_callback<kIndex>...};
  }(std::make_index_sequence<kMostCallbacks>{});
  for (std::size_t index = 0; index < kMostCallbacks; ++index) {
    Callback found = nullptr;
    if (callbacks[index].compare_exchange_strong(found, callback) || found == callback) {
      return kEntries[index];
    }
  }
  return nullptr;
}

}  // namespace

// Only the part that the kernel reads, which is all that syscall() is given.
OpenMask::OpenMask(const sigset_t* mask) : given_(mask != nullptr) {
  if (!given_) return;
  std::memcpy(&copy_, mask, sizeof(KernelMask));
  sigdelset(&copy_, SIGSEGV);
}

void open_inherited_mask() {
  KernelMask inherited = 0;
  unblock_segv(&inherited);
  believes_blocked = (inherited & mask_of(SIGSEGV)) != 0;
}

CrashInHand::CrashInHand(const sigset_t& interrupted, const struct sigaction& action)
    : outer_(std::exchange(handles_crash, (action.sa_flags & SA_NODEFER) == 0)) {
  KernelMask mask = (kernel_mask(interrupted) | kernel_mask(action.sa_mask)) & ~mask_of(SIGSEGV);
  if (handles_crash) mask |= mask_of(kStandIn);
  sys::call(SYS_rt_sigprocmask, SIG_SETMASK, &mask, nullptr, sizeof mask);
}

CrashInHand::~CrashInHand() { handles_crash = outer_; }

bool CrashInHand::was_interrupted(const sigset_t& interrupted) {
  return handles_crash && (kernel_mask(interrupted) & mask_of(kStandIn)) != 0;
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
HOOK(int, sigsuspend, (const sigset_t* mask)) { return NEXT(sigsuspend)(OpenMask(mask).get()); }
HOOK(int, pthread_attr_setsigmask_np, (pthread_attr_t * attributes, const sigset_t* mask)) {
  return NEXT(pthread_attr_setsigmask_np)(attributes, OpenMask(mask).get());
}

HOOK(int, timer_create, (clockid_t clock, const sigevent* event, timer_t* timer)) {
  if (event == nullptr || job_reference() == nullptr)
    return NEXT(timer_create)(clock, event, timer);
  sigevent copy = *event;
  if (copy.sigev_notify == SIGEV_THREAD) {
    copy.sigev_notify_function = entry_for(event->sigev_notify_function);
    if (copy.sigev_notify_function == nullptr) {
      static std::atomic<bool> said;
      say_once(said, "refused timer_create(): a process may have 64 different timer callbacks.");
      return fail(EAGAIN);
    }
  }
  return NEXT(timer_create)(clock, &copy, timer);
}

}  // namespace ebbtide::guest
