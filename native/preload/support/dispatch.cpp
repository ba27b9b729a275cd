#include "preload/support/dispatch.hpp"

#include <asm/unistd.h>
#include <unwind.h>

#include <array>
#include <cstddef>
#include <cstdlib>
#include <optional>
#include <span>

#include "preload/support/libc_code.hpp"

namespace ebbtide::preload {

__attribute__((used)) thread_local constinit Selector selector = Selector::kTrap;

bool is_dispatched(const siginfo_t& info) {
  constexpr int kUserDispatch = 2;
  return info.si_signo == SIGSYS && info.si_code == kUserDispatch;
}

#ifdef __x86_64__

// A stub is a system call and a jump back to one site. Each site gets a stub of its own, so that a
// call needs no room on the stack, and may switch stacks or return twice.
#define CALL_STUBS 2048
#define CLONE_STUBS 64
#define TEXT(value) #value
#define NUMBER(value) TEXT(value)

#pragma GCC visibility push(hidden)
extern "C" {
// Where each stub jumps: just after its site's instruction. An entry is written once.
__attribute__((used)) constinit std::array<std::atomic<Address>, CALL_STUBS> ebbtide_call_sites{};
__attribute__((used)) constinit std::array<std::atomic<Address>, CLONE_STUBS> ebbtide_clone_sites{};

extern const char ebbtide_call_stubs[], ebbtide_clone_stubs[];
extern const char ebbtide_call_opened[], ebbtide_call_made[], ebbtide_call_closing[],
    ebbtide_call_closed[];
long ebbtide_exempt_call(long, long, long, long, long, long, long number);
long ebbtide_enable_dispatch();
long ebbtide_open_call(OpenCall*);
[[noreturn]] void ebbtide_return_from_signal(ucontext_t*);

// The unwinder calls this as a cancellation leaves an untrapped function.
__attribute__((used)) _Unwind_Reason_Code ebbtide_leave_untrapped() {
  selector = Selector::kTrap;
  return _URC_CONTINUE_UNWIND;
}
}
#pragma GCC visibility pop

static_assert(offsetof(OpenCall, words) == 8 && offsetof(OpenCall, mask_during) == 56 &&
              offsetof(OpenCall, mask_after) == 64 && SIG_SETMASK == 2 && kRestart == -512 &&
              kSetDispatch == 59);

// clang-format off
__asm__(R"(
  .pushsection .text
  .macro ebbtide_set_mask offset
    mov $)" NUMBER(__NR_rt_sigprocmask) R"(, %eax
    mov $2, %edi
    lea \offset(%rbx), %rsi
    xor %edx, %edx
    mov $8, %r10d
    syscall
  .endm
  .macro ebbtide_function name
    .globl \name
    .hidden \name
    .type \name, @function
    \name:
  .endm

  .balign 16
.Lexempt_start:
ebbtide_function ebbtide_call_stubs
  .cfi_startproc
  .cfi_def_cfa %rsp, 0
  # For debuggers, the return address is the target of the stub's jump:
  # *((rip & -8) + 8 + *(uint32_t*)((rip & -8) + 4))
  .cfi_escape 0x16, 16, 14, 0x80, 0, 0x09, 0xf8, 0x1a, 0x12, 0x23, 4, 0x94, 4, 0x22, 0x23, 8, 0x06
  .set .Lindex, 0
  .rept )" NUMBER(CALL_STUBS) R"(
    syscall
    jmp *ebbtide_call_sites + 8 * .Lindex(%rip)
    .set .Lindex, .Lindex + 1
  .endr
  .cfi_endproc
  .size ebbtide_call_stubs, . - ebbtide_call_stubs

  # These may change only rcx and r11, as the instruction itself does.
ebbtide_function ebbtide_clone_stubs
  .cfi_startproc
  .cfi_undefined %rip
  .set .Lindex, 0
  .rept )" NUMBER(CLONE_STUBS) R"(
    syscall
    mov ebbtide_clone_sites + 8 * .Lindex(%rip), %r11
    jmp .Lcloned
    .balign 16
    .set .Lindex, .Lindex + 1
  .endr
.Lcloned:
  # The child of a vfork may have left its parent's selector open.
  mov ebbtide_selector@gottpoff(%rip), %rcx
  movb $1, %fs:(%rcx)
  mov %rax, %rcx
  jrcxz .Lin_child
  jmp *%r11
.Lin_child:
  lea -128(%rsp), %rsp
  pushfq
  .irp register, r11, rdi, rsi, rdx, r10, r8
    push %\register
  .endr
  call ebbtide_enable_dispatch
  .irp register, r8, r10, rdx, rsi, rdi, r11
    pop %\register
  .endr
  xor %eax, %eax
  popfq
  lea 128(%rsp), %rsp
  jmp *%r11
  .cfi_endproc
  .size ebbtide_clone_stubs, . - ebbtide_clone_stubs

ebbtide_function ebbtide_enable_dispatch
  .cfi_startproc
  mov $)" NUMBER(__NR_prctl) R"(, %eax
  mov $59, %edi
  mov $1, %esi
  lea .Lexempt_start(%rip), %rdx
  mov $.Lexempt_end - .Lexempt_start, %r10d
  mov %fs:0, %r8
  add ebbtide_selector@gottpoff(%rip), %r8
  syscall
  ret
  .cfi_endproc
  .size ebbtide_enable_dispatch, . - ebbtide_enable_dispatch

ebbtide_function ebbtide_exempt_call
  .cfi_startproc
  mov 8(%rsp), %rax
  mov %rcx, %r10
  syscall
  ret
  .cfi_endproc
  .size ebbtide_exempt_call, . - ebbtide_exempt_call

  # rbx holds the OpenCall, and r12 the result.
ebbtide_function ebbtide_open_call
  .cfi_startproc
  .irp register, rbx, r12
    push %\register
    .cfi_adjust_cfa_offset 8
    .cfi_rel_offset %\register, 0
  .endr
  mov %rdi, %rbx
  mov $-512, %r12
  ebbtide_set_mask 56
ebbtide_call_opened:
  mov (%rbx), %rax
  mov 8(%rbx), %rdi
  mov 16(%rbx), %rsi
  mov 24(%rbx), %rdx
  mov 32(%rbx), %r10
  mov 40(%rbx), %r8
  mov 48(%rbx), %r9
  syscall
ebbtide_call_made:
  mov %rax, %r12
ebbtide_call_closing:
  ebbtide_set_mask 64
ebbtide_call_closed:
  mov %r12, %rax
  .irp register, r12, rbx
    pop %\register
    .cfi_adjust_cfa_offset -8
    .cfi_restore %\register
  .endr
  ret
  .cfi_endproc
  .size ebbtide_open_call, . - ebbtide_open_call

ebbtide_function ebbtide_return_from_signal
  .cfi_startproc
  .cfi_undefined %rip
  mov %rdi, %rsp
  mov $)" NUMBER(__NR_rt_sigreturn) R"(, %eax
  syscall
  ud2
  .cfi_endproc
  .size ebbtide_return_from_signal, . - ebbtide_return_from_signal
.Lexempt_end:

ebbtide_function ebbtide_call_untrapped
  .cfi_startproc
  .cfi_personality 0x1b, ebbtide_leave_untrapped
  mov ebbtide_selector@gottpoff(%rip), %r11
  movzbl %fs:(%r11), %eax
  push %rax
  .cfi_adjust_cfa_offset 8
  movb $0, %fs:(%r11)
  xor %eax, %eax
  call *16(%rsp)
  mov ebbtide_selector@gottpoff(%rip), %r11
  pop %rcx
  .cfi_adjust_cfa_offset -8
  mov %cl, %fs:(%r11)
  ret
  .cfi_endproc
  .size ebbtide_call_untrapped, . - ebbtide_call_untrapped
  .popsection
)");
// clang-format on

namespace {

constexpr std::size_t kInstruction = 2, kCallStub = 8, kCloneStub = 16;

Address instruction_pointer(const ucontext_t& context) {
  return context.uc_mcontext.gregs[REG_RIP];
}

// The kernel returns by a faster way if rcx is as the instruction leaves it.
void resume_at(ucontext_t& context, Address address) {
  context.uc_mcontext.gregs[REG_RIP] = static_cast<greg_t>(address);
  context.uc_mcontext.gregs[REG_RCX] = static_cast<greg_t>(address);
}

bool enter_stub(ucontext_t& context, std::span<std::atomic<Address>> sites, const char* stubs,
                std::size_t stub_size) {
  const Address site = instruction_pointer(context);
  for (std::size_t step = 0; step < sites.size(); ++step) {
    const std::size_t index = (site + step) % sites.size();
    Address found = sites[index];
    if (found == site || (found == 0 && sites[index].compare_exchange_strong(found, site))) {
      resume_at(context, address_of(stubs) + index * stub_size);
      return true;
    }
  }
  return false;
}

long exempt_gate(long number, long a, long b, long c, long d, long e, long f) {
  constexpr long kLastError = 4095;
  const long result = ebbtide_exempt_call(a, b, c, d, e, f, number);
  return result < 0 && result >= -kLastError ? fail<long>(static_cast<int>(-result)) : result;
}

// Another library's syscall() goes on seeing the engine's calls.
sys::Gate wrapped_gate = nullptr;

long gate_by_selector(long number, long a, long b, long c, long d, long e, long f) {
  const Selector before = std::exchange(selector, Selector::kPass);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  const long result = wrapped_gate(number, a, b, c, d, e, f);
  std::atomic_signal_fence(std::memory_order_seq_cst);
  selector = before;
  return result;
}

}  // namespace

bool start_dispatch() {
  if (ebbtide_enable_dispatch() != 0) return false;
  wrapped_gate = sys::gate;
  const bool is_wrapped = !is_libc(reinterpret_cast<void*>(wrapped_gate));
  sys::gate = reinterpret_cast<sys::Gate>(
      reinterpret_cast<void*>(is_wrapped ? &gate_by_selector : &exempt_gate));
  untrappable_start = code_of_libc().start;
  untrappable_size = code_of_libc().size;
  return true;
}

void stop_dispatch_in_thread() { ebbtide_exempt_call(kSetDispatch, 0, 0, 0, 0, 0, __NR_prctl); }

TrappedCall::TrappedCall(ucontext_t& context) : context_(context) {
  const greg_t* registers = context.uc_mcontext.gregs;
  number_ = static_cast<int>(registers[REG_RAX]);
  words_ = {registers[REG_RDI], registers[REG_RSI], registers[REG_RDX],
            registers[REG_R10], registers[REG_R8],  registers[REG_R9]};
}

const void* TrappedCall::site() const { return bytes_at(instruction_pointer(context_)); }

Address TrappedCall::stack_pointer() const { return context_.uc_mcontext.gregs[REG_RSP]; }

bool TrappedCall::make_in_place() {
  return enter_stub(context_, ebbtide_call_sites, ebbtide_call_stubs, kCallStub);
}

bool TrappedCall::make_with_child() {
  return enter_stub(context_, ebbtide_clone_sites, ebbtide_clone_stubs, kCloneStub);
}

void TrappedCall::finish(long result) { context_.uc_mcontext.gregs[REG_RAX] = result; }

void TrappedCall::repeat() { resume_at(context_, instruction_pointer(context_) - kInstruction); }

void show_call_site(siginfo_t& info, ucontext_t& context) {
  const Address stopped = instruction_pointer(context);
  const Address offset = stopped - address_of(ebbtide_call_stubs);
  if (offset >= ebbtide_call_sites.size() * kCallStub) return;
  const Address site = ebbtide_call_sites[offset / kCallStub];
  resume_at(context, offset % kCallStub == 0 ? site - kInstruction : site);
  if (info.si_signo == SIGSYS && info.si_code > 0) info.si_call_addr = bytes_at(site);
}

void return_from_signal(ucontext_t* context) { ebbtide_return_from_signal(context); }

long make_open_call(OpenCall& call) { return ebbtide_open_call(&call); }

OpenCall* close_open_call(ucontext_t& context) {
  const Address stopped = instruction_pointer(context);
  if (stopped < address_of(ebbtide_call_opened) || stopped >= address_of(ebbtide_call_closed)) {
    return nullptr;
  }
  if (stopped < address_of(ebbtide_call_made)) resume_at(context, address_of(ebbtide_call_closing));
  auto* call = reinterpret_cast<OpenCall*>(context.uc_mcontext.gregs[REG_RBX]);
  set_kernel_part(context.uc_sigmask, call->mask_after);
  return call;
}

#else

bool start_dispatch() { return false; }
void stop_dispatch_in_thread() {}
void show_call_site(siginfo_t&, ucontext_t&) {}
OpenCall* close_open_call(ucontext_t&) { return nullptr; }

// No call is trapped, so none of these is reached.
TrappedCall::TrappedCall(ucontext_t& context) : context_(context) {}
const void* TrappedCall::site() const { std::abort(); }
Address TrappedCall::stack_pointer() const { std::abort(); }
bool TrappedCall::make_in_place() { std::abort(); }
bool TrappedCall::make_with_child() { std::abort(); }
void TrappedCall::finish(long) { std::abort(); }
void TrappedCall::repeat() { std::abort(); }
void return_from_signal(ucontext_t*) { std::abort(); }
long make_open_call(OpenCall&) { std::abort(); }
long call_untrapped(long, long, long, long, long, long, void*) { std::abort(); }

#endif

}  // namespace ebbtide::preload
