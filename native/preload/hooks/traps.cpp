#include "preload/hooks/traps.hpp"

#include <linux/audit.h>
#include <sched.h>
#include <sys/ptrace.h>
#include <sys/syscall.h>

#include <algorithm>

#include "ledger/protocol.hpp"
#include "platform/files.hpp"
#include "platform/process.hpp"
#include "preload/engine/arena.hpp"
#include "preload/hooks/call_arguments.hpp"
#include "preload/hooks/call_numbers.hpp"
#include "preload/hooks/call_shapes.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/futex.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/process/descriptors.hpp"
#include "preload/signals/actions.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/interruption.hpp"
#include "preload/signals/masks.hpp"
#include "preload/signals/stacks.hpp"
#include "preload/support/guarded_copy.hpp"
#include "preload/support/libc_code.hpp"

namespace ebbtide::preload {

thread_local constinit Trap* transferring_trap = nullptr;

#ifdef __x86_64__

namespace {

long as_kernel_result(long result) { return result == -1 ? -errno : result; }

// The process may not have joined the job, so this cannot go through the ledger.
[[noreturn]] void stop_without_stub() {
  Text line;
  line << kStoppedPrefix << "the program makes system calls from too many places in its code.";
  line.print_line();
  sys::exit_process(kStoppedStatus);
}

// What clone3() takes. Later versions add to it.
struct CloneRequest {
  std::uint64_t flags;
  Address pidfd, child_id, parent_id;
  std::uint64_t exit_signal;
  Address stack;
  std::size_t stack_size;
  Address storage;
};

// glibc's record of a thread points to itself, here and at its start.
bool is_libcs_thread(Address storage) {
  return guarded_load<Address>(storage + 2 * sizeof(Address)) == storage;
}

bool is_on_pageable_stack(Address address) {
  return arena().contains(address) && !engine().residency.is_wired({address, 1});
}

void wire_for_child(const CloneRequest& request) {
  constexpr std::uint64_t kClonePidfd = 0x1000;  // older headers lack it
  const auto keep = [&](std::uint64_t flags, Address id) {
    if ((request.flags & flags) != 0) wire_or_stop(bytes_at(id), sizeof(int), "a thread's id");
  };
  keep(kClonePidfd, request.pidfd);
  keep(CLONE_PARENT_SETTID, request.parent_id);
  keep(CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID, request.child_id);
  if (is_on_pageable_stack(request.stack + request.stack_size - 1)) {
    const Range stack = arena().overlap({request.stack, request.stack_size});
    wire_or_stop(bytes_at(stack.start), stack.size, "a child's stack");
  }
}

// The program may run on a block from malloc(), as a coroutine library has it do. Its own code can
// fault there, but the engine's cannot, and neither can the return from a handler. Both come after
// a change of the mask, and so that is when such a stack is wired. The work is done in a trap,
// which has a stack of its own.
constexpr long kWireStack = 0xebb7;  // the number of no real call
sys::Gate inner_gate = nullptr;

long gate_that_wires_stacks(long number, long a, long b, long c, long d, long e, long f) {
  constexpr std::size_t kUsualDepth = 16 * kKiB;
  const Address here = address_of(__builtin_frame_address(0));
  if (number == SYS_rt_sigprocmask && arena().contains(here) &&
      !anonymous::is_in_zone(bytes_at(here)) &&
      (is_on_pageable_stack(here) || is_on_pageable_stack(here - kUsualDepth))) {
    const CallsTrapped trapped;
    long result = kWireStack;
    __asm__ volatile("syscall" : "+a"(result) : : "rcx", "r11", "memory");
  }
  return inner_gate(number, a, b, c, d, e, f);
}

long wire_stack_near(Address stack_pointer) {
  constexpr std::size_t kReach = 64 * kKiB;
  const Range near = arena().overlap({stack_pointer - kReach, 2 * kReach});
  wire_or_stop(bytes_at(near.start), near.size, "a coroutine's stack");
  return 0;
}

}  // namespace

bool start_trapping() {
  if (!start_dispatch()) return false;
  inner_gate = std::exchange(
      sys::gate, reinterpret_cast<sys::Gate>(reinterpret_cast<void*>(&gate_that_wires_stacks)));
  return true;
}

class Trap {
 public:
  explicit Trap(ucontext_t& context) : call_(context) {}

  void serve();
  void refuse() { call_.finish(-ENOSYS); }
  long transfer(Words words);
  const Interruption& interruption() const { return interruption_; }

 private:
  long number() const { return call_.number(); }
  const Words& words() const { return call_.words(); }
  KernelMask mask() const { return kernel_part(call_.context().uc_sigmask); }
  bool is_in_engine() const { return (mask() & kFaultSignals) != 0; }

  long call(const Words& given) { return interruption_.call(number(), given, mask()); }
  void pass();
  template <class Work>
  void finish_with(const Work& work);

  bool serve_mappings_and_descriptors();
  void serve_by_shape();
  long call_futex();
  void start_child(const CloneRequest& request);
  void serve_clone3();
  long set_mask() const;
  void set_action();
  void set_signal_stack();
  bool is_never_cut_short() const;

  TrappedCall call_;
  Interruption interruption_;
  bool has_transferred_ = false;
};

void Trap::pass() {
  if (call_.make_in_place()) return;
  if (number() == SYS_rt_sigreturn) {
    return_from_signal(reinterpret_cast<ucontext_t*>(call_.stack_pointer()));
  }
  finish_with([&] { return call(words()); });
}

// Work that may fault or block needs our own stack. A thread that has none yet gets it, and traps
// again.
template <class Work>
void Trap::finish_with(const Work& work) {
  const sys::KeepErrno keep;
  if (call_.context().uc_stack.ss_size == 0) {
    ensure_signal_stack(call_.context());
    return call_.repeat();
  }
  const long result = work();
  result == kRestart ? call_.repeat() : call_.finish(result);
}

void Trap::serve() {
  constexpr long kSetThreadPointer = 0x1002;  // ARCH_SET_FS
  const Words& given = words();
  switch (number()) {
    case SYS_rt_sigprocmask: return call_.finish(set_mask());
    // libc sets its own handlers as the first thread starts, which may be one of the engine's.
    case SYS_rt_sigaction: return set_action();
    case SYS_fork: return start_child({});
    case SYS_vfork: return start_child({CLONE_VM | CLONE_VFORK, 0, 0, 0, 0, 0, 0, 0});
    case kClone3: return serve_clone3();
    case SYS_clone: {
      constexpr std::size_t kUsualStack = 1 * kMiB;  // only the top of the stack is known
      const auto field = [&](int index) { return static_cast<Address>(given[index]); };
      return start_child({field(0), field(2), field(3), field(2), 0, field(1) - kUsualStack,
                          field(1) != 0 ? kUsualStack : 0, field(4)});
    }
    case SYS_arch_prctl:
      // A runtime that does without libc's threads can neither fault nor be trapped.
      if (given[0] != kSetThreadPointer) break;
      stop_dispatch_in_thread();
      return call_.repeat();
    case SYS_ptrace:
      // The parent would get every trap before the exec that it expects, and after a vfork it could
      // not even answer.
      if (given[0] != PTRACE_TRACEME) break;
      stop_dispatch_in_thread();
      return call_.repeat();
    case SYS_prctl:
      // A name would stay with the frame, and keep the kernel from treating it as one mapping.
      if (static_cast<int>(given[0]) == kNameMapping && is_managed(bytes_at(given[2]))) {
        return call_.finish(0);
      }
      if (static_cast<int>(given[0]) != kSetDispatch) break;
      return call_.finish(given[1] == 0 ? 0 : -EINVAL);
    default: break;
  }
  if (is_in_engine()) return pass();
  switch (number()) {
    case kWireStack: return finish_with([&] { return wire_stack_near(call_.stack_pointer()); });
    case SYS_sigaltstack: return set_signal_stack();
    case SYS_futex:
      if (!FutexCall(given).needs_pages()) return pass();
      return finish_with([&] { return call_futex(); });
    case SYS_execve:
    case SYS_execveat:
      // The new program inherits the mask that this one believes it has.
      return finish_with([&] {
        return exec_from_trap(number(), given, interruption_, mask() | seemingly_blocked());
      });
    default:
      if (!serve_mappings_and_descriptors()) serve_by_shape();
  }
}

bool Trap::serve_mappings_and_descriptors() {
  const auto is_ours = [](long word) {
    const auto descriptor = static_cast<int>(word);
    return unless_ours(descriptor) != descriptor;
  };
  const Words& given = words();
  switch (number()) {
    case SYS_close:
      if (!is_ours(given[0])) return false;
      call_.finish(-EBADF);
      return true;
    case SYS_dup2:
    case SYS_dup3:
      if (is_ours(given[1])) {
        const sys::KeepErrno keep;
        if (!vacate_descriptor(static_cast<int>(given[0]), static_cast<int>(given[1]))) {
          call_.finish(-errno);
          return true;
        }
      }
      return false;
    case kCloseRange:
    case SYS_mlockall: break;
    default:
      if (const sys::KeepErrno keep; !is_allowed(number(), given)) {
        call_.finish(-errno);
        return true;
      }
      // libc makes these calls either on its own memory or for one of our hooks.
      if (!changes_managed_mapping(number(), given) || is_libc(call_.site())) return false;
  }
  finish_with([&] { return as_kernel_result(*through_hook(number(), given)); });
  return true;
}

void Trap::serve_by_shape() {
  const std::string_view shape = shape_of_call(number(), words());
  if (!needs_preparing(shape, words())) return pass();
  finish_with([&] {
    if (is_transfer(shape)) {
      Trap* const outer = std::exchange(transferring_trap, this);
      const long result = as_kernel_result(*through_hook(number(), words()));
      transferring_trap = outer;
      return result;
    }
    const CallArguments arguments(shape, words());
    const long result = call(arguments.words());
    return arguments.copy_back() ? result : -EFAULT;
  });
}

// A signal that comes while the word is fetched ends the wait too, since that can take long.
long Trap::call_futex() {
  const FutexCall futex(words());
  const long result = futex.make([&](const Words& ready) { return call(ready); });
  return result == kRestart && futex.waits() && interruption_.ends_waits() ? -EINTR : result;
}

long Trap::transfer(Words given) {
  long kind = number();
  if (kind == SYS_recvmmsg) kind = SYS_recvmsg;  // the hooks take one message at a time
  if (kind == SYS_sendmmsg) kind = SYS_sendmsg;
  // The kernel takes the offset in two words.
  if (kind == SYS_preadv2 || kind == SYS_pwritev2) given[5] = std::exchange(given[4], 0);
  long result = interruption_.call(kind, given, mask());
  if (result == kRestart && has_transferred_ && is_never_cut_short()) {
    result = sys::call(kind, given[0], given[1], given[2], given[3], given[4], given[5]);
  }
  has_transferred_ = true;
  return result < 0 ? fail<long>(static_cast<int>(-result)) : result;
}

bool Trap::is_never_cut_short() const {
  if (number() == SYS_process_vm_readv || number() == SYS_process_vm_writev) return true;
  if (number() == SYS_getrandom) return false;
  const std::optional<sys::FileStatus> file = sys::file_status(static_cast<int>(words()[0]));
  return file && (S_ISREG(file->st_mode) || S_ISBLK(file->st_mode));
}

void Trap::serve_clone3() {
  constexpr std::uint64_t kClearsHandlers = std::uint64_t{1} << 32;
  const std::optional<CloneRequest> request = guarded_load<CloneRequest>(words()[0]);
  if (!request) return pass();
  // Such a child would die of its first trap. Callers fall back to clone(), as on older kernels.
  if ((request->flags & kClearsHandlers) != 0) return refuse();
  if (!is_in_engine()) wire_or_stop(bytes_at(words()[0]), words()[1], "a new thread's record");
  start_child(*request);
}

void Trap::start_child(const CloneRequest& request) {
  const auto has = [&](std::uint64_t flags) { return (request.flags & flags) != 0; };
  // fork() holds the engine's locks here. It names only its thread's record, which never leaves.
  if (!is_in_engine()) wire_for_child(request);
  // Such a thread shares its creator's selector, which must then stay shut.
  if (has(CLONE_VM) && !has(CLONE_VFORK | CLONE_SETTLS)) untrappable_size = 0;
  const bool is_foreign = has(CLONE_SETTLS) && !is_libcs_thread(request.storage);
  if (!(is_foreign ? call_.make_in_place() : call_.make_with_child())) stop_without_stub();
}

// The handler's return sets the mask that its context shows.
long Trap::set_mask() const {
  const auto [how, given, old, size, unused, also_unused] = words();
  if (size != sizeof(KernelMask)) return -EINVAL;
  const KernelMask shown = mask() | seemingly_blocked();
  if (given != 0) {
    const std::optional<KernelMask> wanted = guarded_load<KernelMask>(given);
    if (!wanted) return -EFAULT;
    if (!change_mask_in(call_.context(), static_cast<int>(how), *wanted)) return -EINVAL;
  }
  return old == 0 || guarded_copy(bytes_at(old), &shown, sizeof shown) ? 0 : -EFAULT;
}

void Trap::set_action() {
  const auto [signal, given, old, size, unused, also_unused] = words();
  KernelAction wanted{}, previous{};
  if (given != 0 && !guarded_copy(&wanted, bytes_at(given), sizeof wanted)) {
    return call_.finish(-EFAULT);
  }
  if (is_wrapper(wanted.handler) && is_libc(call_.site())) return pass();  // it is from our hook
  const sys::KeepErrno keep;
  if (raw_sigaction(static_cast<int>(signal), given != 0 ? &wanted : nullptr, &previous, size) !=
      0) {
    return call_.finish(-errno);
  }
  call_.finish(old == 0 || guarded_copy(bytes_at(old), &previous, sizeof previous) ? 0 : -EFAULT);
}

void Trap::set_signal_stack() {
  const auto [given, old, a, b, c, d] = words();
  ensure_signal_stack(call_.context());
  SignalStack* ours = SignalStack::find(call_.context().uc_stack);
  // A vfork child's stack is not its parent's, so the kernel must have it.
  if (ours == nullptr || (given != 0 && !ours->belongs_to_caller())) return pass();
  const stack_t previous = ours->program_stack.describe(call_.stack_pointer());
  if (given != 0) {
    const std::optional<stack_t> wanted = guarded_load<stack_t>(given);
    if (!wanted) return call_.finish(-EFAULT);
    if ((wanted->ss_flags & SS_DISABLE) == 0 &&
        !wire(wanted->ss_sp, wanted->ss_size, "a signal stack")) {
      return call_.finish(-ENOMEM);
    }
    const int error = ours->program_stack.change(*wanted, call_.stack_pointer());
    if (error != 0) return call_.finish(-error);
  }
  call_.finish(old == 0 || guarded_copy(bytes_at(old), &previous, sizeof previous) ? 0 : -EFAULT);
}

long continue_transfer(Trap& trap, Words words) { return trap.transfer(words); }

#else

bool start_trapping() { return false; }
long continue_transfer(Trap&, Words) { return fail(ENOSYS); }  // no call is trapped

#endif

void on_trap(int, siginfo_t* info, void* raw_context) {
  auto* context = static_cast<ucontext_t*>(raw_context);
#ifdef __x86_64__
  if (is_dispatched(*info) && pages_all_memory()) {
    Trap trap(*context);
    info->si_arch == AUDIT_ARCH_X86_64 ? trap.serve() : trap.refuse();
    trap.interruption().deliver_if_any(info, context);
    // A held signal takes over this frame. To raise it would run its handler on top of ours.
    if (const std::optional<siginfo_t> held = take_unblocked_signal()) {
      *info = *held;
      pass_on(info, context, true);
    }
    return_from_signal(context);
  }
#endif
  ensure_signal_stack(*context);
  pass_on(info, context, IS_CALLED_BY_KERNEL(raw_context));
}

}  // namespace ebbtide::preload
