#include "preload/signals/frames.hpp"

#include <cerrno>
#include <cstdlib>
#include <cstring>

namespace ebbtide::preload {

// From the bottom, a frame holds the return address, the context, the siginfo and the vector
// registers.
SignalFrame::SignalFrame(siginfo_t* info, ucontext_t* context, Range stack)
    : range_(Range::between(address_of(context) - sizeof(void*), stack.end())),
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
  constexpr greg_t kWriteBit = 2;
  return (context.uc_mcontext.gregs[REG_ERR] & kWriteBit) != 0;
}

bool interrupted_a_system_call(const ucontext_t& context) {
  return context.uc_mcontext.gregs[REG_RAX] == -EINTR;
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

std::optional<bool> was_write(const ucontext_t&) { return std::nullopt; }

bool interrupted_a_system_call(const ucontext_t& context) {
  return static_cast<long>(context.uc_mcontext.regs[0]) == -EINTR;
}

Address free_stack_top(const ucontext_t& context) { return context.uc_mcontext.sp; }

void SignalFrame::copy_to(const SignalFrame&) const { std::abort(); }
void SignalFrame::enter(Entry, int, sighandler_t, KernelMask) const { std::abort(); }

#endif

}  // namespace ebbtide::preload
