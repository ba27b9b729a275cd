#include "guest/signals.hpp"

#include <sys/syscall.h>
#include <ucontext.h>

#include <cstring>

#include "guest/guest.hpp"
#include "guest/hook.hpp"
#include "guest/report.hpp"

namespace ebbtide::guest {
namespace {

using Action = struct sigaction;

// The program's SIGSEGV action. Written to a fresh entry each time, so that readers need no lock.
class ProgramAction {
 public:
  Action get() const { return entries_[current_]; }
  void set(const Action& action) {
    const std::size_t entry = ++written_ % entries_.size();
    entries_[entry] = action;
    current_ = entry;
  }

 private:
  std::array<Action, 16> entries_{};
  std::atomic<std::size_t> written_{0};
  std::atomic<std::size_t> current_{0};
};

constinit ProgramAction program_action;
std::atomic<long> owner{0};  // the process whose action that is; 0 until the handler is installed
thread_local constinit Faulter faulter{};

int set_real_action(int signal, const Action* action, Action* old);

std::optional<Access> reported_access([[maybe_unused]] const ucontext_t& context) {
#ifdef __x86_64__
  constexpr greg_t kWriteBit = 2;
  return (context.uc_mcontext.gregs[REG_ERR] & kWriteBit) != 0 ? Access::kWrite : Access::kRead;
#else
  return std::nullopt;
#endif
}

// Does what the kernel would have done without us.
__attribute__((noinline)) void deliver(siginfo_t* info, ucontext_t* context) {
  const Action action = program_action.get();
  const bool was_sent = info->si_code <= 0;
  if (action.sa_handler == SIG_IGN && was_sent) return;
  if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN ||
      (!was_sent && CrashInHand::was_interrupted(context->uc_sigmask))) {
    const Action fatal{};
    set_real_action(SIGSEGV, &fatal, nullptr);
    // A fault would repeat by itself, unless its page came to life meanwhile.
    sys::call(SYS_rt_tgsigqueueinfo, sys::call(SYS_getpid), sys::call(SYS_gettid), SIGSEGV, info);
    return;
  }
  if ((action.sa_flags & SA_RESETHAND) != 0) program_action.set({});
  const CrashInHand in_hand(context->uc_sigmask, action);
  if ((action.sa_flags & SA_SIGINFO) != 0) {
    action.sa_sigaction(SIGSEGV, info, context);
  } else {
    action.sa_handler(SIGSEGV);
  }
}

// Runs with every signal blocked, perhaps on a small alternate stack.
void on_fault(int, siginfo_t* info, void* raw_context) {
  auto* context = static_cast<ucontext_t*>(raw_context);
  bool served = false;
  if (info->si_code > 0 && is_managed(info->si_addr)) {
    require_attended();
    require(guest().residency.fault(address_of(info->si_addr), reported_access(*context), faulter,
                                    served));
  }
  if (!served) deliver(info, context);
}

}  // namespace

HOOK(int, sigaction, (int signal, const Action* action, Action* old)) {
  if (signal == SIGSEGV && owner != 0) {
    const Action previous = program_action.get();
    // The child of a vfork shares our memory, and resets handlers that are not its to reset.
    if (action != nullptr && !is_vfork_child()) program_action.set(*action);
    if (old != nullptr) *old = previous;
    return 0;
  }
  if (action == nullptr) return NEXT(sigaction)(signal, nullptr, old);
  Action open = *action;
  sigdelset(&open.sa_mask, SIGSEGV);
  return NEXT(sigaction)(signal, &open, old);
}

HOOK(int, __sigaction, (int signal, const Action* action, Action* old)) {
  return hook_sigaction(signal, action, old);
}

long set_kernel_action(int signal, const KernelAction* action, KernelAction* old,
                       std::size_t size) {
  KernelAction wanted = action != nullptr ? *action : KernelAction{};
  KernelAction previous{};
  if (signal == SIGSEGV && size == sizeof(KernelMask)) {
    Action given{}, found{};
    given.sa_handler = wanted.handler;
    given.sa_flags = static_cast<int>(wanted.flags);
    std::memcpy(&given.sa_mask, &wanted.mask, size);
    if (hook_sigaction(signal, action != nullptr ? &given : nullptr, &found) != 0) return -1;
    previous = {found.sa_handler, static_cast<unsigned>(found.sa_flags), found.sa_restorer, 0};
    std::memcpy(&previous.mask, &found.sa_mask, size);
  } else {
    wanted.mask &= ~mask_of(SIGSEGV);
    const KernelAction* open = action != nullptr ? &wanted : nullptr;
    if (sys::gate(SYS_rt_sigaction, long{signal}, open, &previous, size) != 0) return -1;
  }
  if (old != nullptr) *old = previous;
  return 0;
}

namespace {

int set_real_action(int signal, const Action* action, Action* old) {
  return NEXT(sigaction)(signal, action, old);
}

sighandler_t set_program_handler(sighandler_t handler, unsigned flags) {
  Action action{}, old{};
  action.sa_handler = handler;
  action.sa_flags = static_cast<int>(flags);
  return hook_sigaction(SIGSEGV, &action, &old) == 0 ? old.sa_handler : SIG_ERR;
}

}  // namespace

#define HOOK_SIGNAL(name, flags)                                                                  \
  HOOK(sighandler_t, name, (int signal, sighandler_t handler)) {                                  \
    return signal == SIGSEGV ? set_program_handler(handler, flags) : NEXT(name)(signal, handler); \
  }
HOOK_SIGNAL(signal, SA_RESTART)
HOOK_SIGNAL(bsd_signal, SA_RESTART)
HOOK_SIGNAL(ssignal, SA_RESTART)
HOOK_SIGNAL(sysv_signal, SA_RESETHAND | SA_NODEFER)
HOOK_SIGNAL(__sysv_signal, SA_RESETHAND | SA_NODEFER)

HOOK(sighandler_t, sigset, (int signal, sighandler_t handler)) {
  if (signal != SIGSEGV) return NEXT(sigset)(signal, handler);
  return handler == SIG_HOLD ? program_action.get().sa_handler : set_program_handler(handler, 0);
}

HOOK(int, sigignore, (int signal)) {
  if (signal != SIGSEGV) return NEXT(sigignore)(signal);
  return set_program_handler(SIG_IGN, 0) == SIG_ERR ? -1 : 0;
}

void install_fault_handler() {
  Action ours{}, earlier{};
  ours.sa_sigaction = on_fault;
  ours.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&ours.sa_mask);
  set_real_action(SIGSEGV, &ours, &earlier);
  program_action.set(earlier);
  own_signals_in_child();
  open_inherited_mask();
}

bool is_vfork_child() { return sys::call(SYS_getpid) != owner; }

void own_signals_in_child() {
  if (job_reference() != nullptr) owner = sys::call(SYS_getpid);
}

}  // namespace ebbtide::guest
