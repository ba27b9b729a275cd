#include "preload/support/guarded_copy.hpp"

#include <cstring>

namespace ebbtide::preload {

#ifdef __x86_64__

#pragma GCC visibility push(hidden)
extern "C" {
// Returns the bytes that are left.
std::size_t ebbtide_guarded_copy(void* to, const void* from, std::size_t size);
extern const char ebbtide_copying[], ebbtide_copied[];
}
#pragma GCC visibility pop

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

bool guarded_copy(void* to, const void* from, std::size_t size) {
  return ebbtide_guarded_copy(to, from, size) == 0;
}

bool abandon_guarded_copy(ucontext_t& context) {
  greg_t& next = context.uc_mcontext.gregs[REG_RIP];
  if (static_cast<Address>(next) != address_of(ebbtide_copying)) return false;
  next = static_cast<greg_t>(address_of(ebbtide_copied));
  return true;
}

#else

bool guarded_copy(void* to, const void* from, std::size_t size) {
  std::memcpy(to, from, size);
  return true;
}

bool abandon_guarded_copy(ucontext_t&) { return false; }

#endif

}  // namespace ebbtide::preload
