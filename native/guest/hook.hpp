// Replacing a libc function, and reaching the one replaced.
#pragma once

#include <atomic>

namespace ebbtide::guest {

// All hooks lie in one section, and are resolved at start-up: dlsym is not safe in a signal
// handler or after vfork. One that is called earlier resolves itself.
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
// libc's dlsym, which is hooked too.
void* look_up(void* handle, const char* name);

}  // namespace ebbtide::guest

// Opens the definition of a replacement for `name`. The assembler name keeps it clear of libc's
// own declaration, with its attributes and fortified inlines.
#define EXPORT(result, name, parameters) \
  extern "C" __attribute__((visibility("default"))) result hook_##name parameters __asm__(#name);

#define HOOK(result, name, parameters)                                                       \
  EXPORT(result, name, parameters)                                                           \
  __attribute__((section("ebbtide_hooks"), used)) static ::ebbtide::guest::Hook link_##name{ \
      #name, nullptr};                                                                       \
  result hook_##name parameters

#define NEXT(name) (reinterpret_cast<decltype(&hook_##name)>(link_##name.next()))
