// The macros that replace a libc function with a hook, and that call the function which was
// replaced.
#pragma once

#include <array>
#include <atomic>
#include <cerrno>

namespace ebbtide::preload {

// Holds the next definition of a hooked function. All of these lie in one section, and are resolved
// at startup, because dlsym is not safe in a signal handler or after vfork. One that is needed
// earlier resolves itself.
struct alignas(16) Hook {
  const char* name;
  std::atomic<void*> resolved;

  void* next() {
    void* function = resolved.load(std::memory_order_relaxed);
    return function != nullptr ? function : resolve();
  }
  void* resolve();
};

void resolve_hooks();
// Whether `function` is the definition of `name` that one of our hooks has replaced.
bool is_replaced(const char* name, const void* function);

// libc's own dlsym(), since the name is hooked. look_up() calls it from this library.
using LookUp = void* (*)(void* handle, const char* name);
LookUp libc_dlsym();
void* look_up(void* handle, const char* name);

// Takes the place of a function that this libc lacks, and fails with ENOSYS.
long missing_from_this_libc();
inline bool is_missing_from_this_libc(const char* name) {
  return is_replaced(name, reinterpret_cast<void*>(&missing_from_this_libc));
}
// Where this library was loaded from.
const char* library_path();

// The x86-64 and AArch64 conventions let any function of integers and pointers, variadic or not,
// be called with six words. A hook that only passes them on needs no signature.
using Words = std::array<long, 6>;
using Function = long (*)(long, long, long, long, long, long);
#define SIX_WORDS (long a, long b, long c, long d, long e, long f)

// Sets errno and returns -1, as libc does.
template <class Result = int>
Result fail(int error) {
  errno = error;
  return (Result)-1;
}

}  // namespace ebbtide::preload

// Declares `hook_NAME` as the exported symbol NAME. The different name in the source keeps it clear
// of libc's own declaration, with its attributes and fortified inlines.
#define EXPORT(result, name, parameters) \
  extern "C" __attribute__((visibility("default"))) result hook_##name parameters __asm__(#name);

// Opens the definition of a hook. NEXT(name) is then the function that it replaces.
#define HOOK(result, name, parameters)                                                         \
  EXPORT(result, name, parameters)                                                             \
  __attribute__((section("ebbtide_hooks"), used)) static ::ebbtide::preload::Hook link_##name{ \
      #name, nullptr};                                                                         \
  result hook_##name parameters

#define NEXT(name) (reinterpret_cast<decltype(&hook_##name)>(link_##name.next()))
#define IS_MISSING(name) (link_##name.next() == reinterpret_cast<void*>(&missing_from_this_libc))
