#include "preload/signals/frames.hpp"

#include <cerrno>
#include <cstring>

namespace ebbtide::preload {

SignalFrame::SignalFrame(siginfo_t* info, ucontext_t* context, Range stack)
    : range_(Range::between(address_of(context) - kBelowContext, stack.end())),
      info_(address_of(info)),
      context_(address_of(context)) {}

SignalFrame SignalFrame::below(Address top) const {
  constexpr std::size_t kRegistersAlignment = 64;
  const Address shift = round_down(top - range_.end(), kRegistersAlignment);
  SignalFrame moved = *this;
  moved.range_.start += shift;
  moved.info_ += shift;
  moved.context_ += shift;
  return moved;
}

#ifdef __x86_64__

std::optional<bool> was_write(const ucontext_t& context) {
  constexpr greg_t kPageFault = 14, kWriteBit = 2;
  // gVisor leaves both registers at 0.
  if (context.uc_mcontext.gregs[REG_TRAPNO] != kPageFault) return std::nullopt;
  return (context.uc_mcontext.gregs[REG_ERR] & kWriteBit) != 0;
}

bool interrupted_a_system_call(const ucontext_t& context) {
  return context.uc_mcontext.gregs[REG_RAX] == -EINTR;
}

constexpr greg_t kCallBytes = 2;

// The instruction has left its own end in rcx, and the kernel has stepped back over it.
sys::Wait wait_to_restart(const ucontext_t& context) {
  const greg_t* registers = context.uc_mcontext.gregs;
  if (registers[REG_RCX] != registers[REG_RIP] + kCallBytes) return sys::Wait::kNone;
  return sys::kind_of_wait(registers[REG_RAX], registers[REG_RDI], registers[REG_RSI]);
}

void interrupt_wait(ucontext_t& context) {
  context.uc_mcontext.gregs[REG_RIP] += kCallBytes;
  context.uc_mcontext.gregs[REG_RAX] = -EINTR;
}

Address free_stack_top(const ucontext_t& context) {
  constexpr std::size_t kRedZone = 128;
  return static_cast<Address>(context.uc_mcontext.gregs[REG_RSP]) - kRedZone;
}

void SignalFrame::copy_to(const SignalFrame& other) const {
  std::memcpy(bytes_at(other.start()), bytes_at(start()), range_.size);
  fpregset_t& registers = reinterpret_cast<ucontext_t*>(other.context_)->uc_mcontext.fpregs;
  if (registers == nullptr) return;
  registers = reinterpret_cast<fpregset_t>(address_of(registers) - start() + other.start());
}

void SignalFrame::enter(Entry entry, int signal, sighandler_t handler, KernelMask mask) const {
  __asm__ volatile("mov %[mask], %%r8\n mov %[start], %%rsp\n jmp *%%rax"
                   :
                   : "a"(entry), "D"(signal), "S"(info_), "d"(context_),
                     "c"(handler), [mask] "r"(mask), [start] "r"(start())
                   : "r8", "memory");
  __builtin_unreachable();
}

#else

// Unwinders and debuggers know a signal frame by these two instructions. They look up the one
// before a return address, which must therefore have no unwind table either.
extern "C" __attribute__((visibility("hidden"))) const char ebbtide_end_of_signal[];
__asm__(R"(
  .pushsection .text
  .balign 4
  nop
ebbtide_end_of_signal:
  mov x8, 139  // rt_sigreturn
  svc 0
  .popsection
)");

namespace {

// Such records follow the registers in a context.
struct Record {
  std::uint32_t magic, size;
  std::uint64_t value;
};
constexpr std::uint32_t kSyndromeRecord = 0x45535201, kOverflowRecord = 0x45585401;

Record* find_record(const ucontext_t& context, std::uint32_t magic) {
  const Range records{address_of(context.uc_mcontext.__reserved),
                      sizeof context.uc_mcontext.__reserved};
  for (Address at = records.start; at + sizeof(Record) <= records.end();) {
    auto* record = reinterpret_cast<Record*>(at);
    if (record->size == 0) break;
    if (record->magic == magic) return record;
    at += record->size;
  }
  return nullptr;
}

}  // namespace

// An atomic operation on an absent page counts as a read, and then faults again as a write.
std::optional<bool> was_write(const ucontext_t& context) {
  constexpr std::uint64_t kDataAbort = 0x24, kWriteBit = 1 << 6, kCacheMaintenanceBit = 1 << 8;
  const Record* syndrome = find_record(context, kSyndromeRecord);
  if (syndrome == nullptr) return std::nullopt;
  return (syndrome->value >> 26 & 0x3F) == kDataAbort &&
         (syndrome->value & (kWriteBit | kCacheMaintenanceBit)) == kWriteBit;
}

bool interrupted_a_system_call(const ucontext_t& context) {
  return static_cast<long>(context.uc_mcontext.regs[0]) == -EINTR;
}

constexpr std::uint32_t kCall = 0xd4000001;  // svc 0

sys::Wait wait_to_restart(const ucontext_t& context) {
  const mcontext_t& state = context.uc_mcontext;
  const auto word = [&](int index) { return static_cast<long>(state.regs[index]); };
  if (*reinterpret_cast<const std::uint32_t*>(state.pc) != kCall) return sys::Wait::kNone;
  return sys::kind_of_wait(word(8), word(0), word(1));
}

void interrupt_wait(ucontext_t& context) {
  context.uc_mcontext.pc += sizeof kCall;
  context.uc_mcontext.regs[0] = static_cast<std::uint64_t>(-EINTR);
}

Address free_stack_top(const ucontext_t& context) { return context.uc_mcontext.sp; }

void SignalFrame::copy_to(const SignalFrame& other) const {
  std::memcpy(bytes_at(other.start()), bytes_at(start()), range_.size);
  // Long vector registers lie beyond the context, at an address that this record holds.
  Record* overflow = find_record(*reinterpret_cast<ucontext_t*>(other.context_), kOverflowRecord);
  if (overflow != nullptr) overflow->value += other.start() - start();
}

void SignalFrame::enter(Entry entry, int signal, sighandler_t handler, KernelMask mask) const {
  const Address outer_frame = reinterpret_cast<ucontext_t*>(context_)->uc_mcontext.regs[29];
  const Address words[]{static_cast<Address>(signal),
                        info_,
                        context_,
                        reinterpret_cast<Address>(handler),
                        mask,
                        start(),
                        outer_frame,
                        address_of(ebbtide_end_of_signal),
                        reinterpret_cast<Address>(entry)};
  __asm__ volatile(R"(
    mov x16, %0
    ldp x0, x1, [x16]
    ldp x2, x3, [x16, 16]
    ldp x4, x5, [x16, 32]
    ldp x29, x30, [x16, 48]
    ldr x16, [x16, 64]
    mov sp, x5
    br x16)"
                   :
                   : "r"(words)
                   : "memory");
  __builtin_unreachable();
}

#endif

}  // namespace ebbtide::preload
