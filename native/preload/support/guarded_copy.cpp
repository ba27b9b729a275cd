#include "preload/support/guarded_copy.hpp"

namespace ebbtide::preload {

#pragma GCC visibility push(hidden)
extern "C" {
// Returns the bytes that are left.
std::size_t ebbtide_guarded_copy(void* to, const void* from, std::size_t size);
extern const char ebbtide_copying[], ebbtide_copied[];
}
#pragma GCC visibility pop

bool guarded_copy(void* to, const void* from, std::size_t size) {
  return ebbtide_guarded_copy(to, from, size) == 0;
}

#ifdef __x86_64__

__asm__(R"(
  .pushsection .text
  .type ebbtide_guarded_copy, @function
ebbtide_guarded_copy:
  .cfi_startproc
  mov %rdx, %rcx
ebbtide_copying:
  rep movsb
ebbtide_copied:
  mov %rcx, %rax
  ret
  .cfi_endproc
  .size ebbtide_guarded_copy, . - ebbtide_guarded_copy
  .popsection
)");

bool abandon_guarded_copy(ucontext_t& context) {
  greg_t& next = context.uc_mcontext.gregs[REG_RIP];
  if (static_cast<Address>(next) != address_of(ebbtide_copying)) return false;
  next = static_cast<greg_t>(address_of(ebbtide_copied));
  return true;
}

#else

__asm__(R"(
  .pushsection .text
  .balign 4
  .type ebbtide_guarded_copy, %function
ebbtide_guarded_copy:
  .cfi_startproc
  cbz x2, ebbtide_copied
ebbtide_copying:
  ldrb w3, [x1], 1
  strb w3, [x0], 1
  subs x2, x2, 1
  b.ne ebbtide_copying
ebbtide_copied:
  mov x0, x2
  ret
  .cfi_endproc
  .size ebbtide_guarded_copy, . - ebbtide_guarded_copy
  .popsection
)");

bool abandon_guarded_copy(ucontext_t& context) {
  auto& next = context.uc_mcontext.pc;
  if (next < address_of(ebbtide_copying) || next >= address_of(ebbtide_copied)) return false;
  next = address_of(ebbtide_copied);
  return true;
}

#endif

}  // namespace ebbtide::preload
