#include "preload/support/hook.hpp"

#include <dlfcn.h>

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <span>
#include <string_view>
#include <utility>

// The linker defines these around the section.
extern "C" __attribute__((visibility("hidden"))) ebbtide::preload::Hook first_hook[] __asm__(
    "__start_ebbtide_hooks");
extern "C" __attribute__((visibility("hidden"))) ebbtide::preload::Hook last_hook[] __asm__(
    "__stop_ebbtide_hooks");

namespace ebbtide::preload {
namespace {

std::span<Hook> hooks() { return {first_hook, last_hook}; }

// Before glibc 2.36, dlsym finds a function's first version, which has other types or behaviour.
void* in_current_version(const char* name, void* found) {
  constexpr std::pair<std::string_view, const char*> kVersions[] = {
      {"pthread_cond_", "GLIBC_2.3.2"},
      {"realpath", "GLIBC_2.3"},
      {"timer_", "GLIBC_2.3.3"},
      {"lio_listio", "GLIBC_2.4"},
      {"posix_spawn", "GLIBC_2.15"}};
  for (const auto& [prefix, version] : kVersions) {
    if (!std::string_view(name).starts_with(prefix)) continue;
    if (found != dlvsym(RTLD_NEXT, name, "GLIBC_2.2.5")) break;
    if (void* current = dlvsym(RTLD_NEXT, name, version)) return current;
  }
  return found;
}

}  // namespace

LookUp libc_dlsym() {
  static std::atomic<void*> found;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (found.load(std::memory_order_relaxed) != nullptr) break;
    found = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<LookUp>(found.load(std::memory_order_relaxed));
}

__attribute__((noinline)) void* look_up(void* handle, const char* name) {
  void* function = libc_dlsym()(handle, name);
  __asm__ volatile("");  // no tail call: RTLD_NEXT must start from this library
  return function;
}

long missing_from_this_libc() { return fail(ENOSYS); }

const char* library_path() {
  Dl_info library{};
  dladdr(first_hook, &library);
  return library.dli_fname;
}

void* Hook::resolve() {
  const int saved_errno = errno;
  void* function = in_current_version(name, look_up(RTLD_NEXT, name));
  if (function == nullptr) function = reinterpret_cast<void*>(&missing_from_this_libc);
  resolved = function;
  errno = saved_errno;
  return function;
}

void resolve_hooks() {
  for (Hook& hook : hooks()) hook.next();
  dlerror();
}

bool is_replaced(const char* name, const void* function) {
  return std::ranges::any_of(hooks(), [&](const Hook& hook) {
    return hook.resolved.load(std::memory_order_relaxed) == function &&
           std::strcmp(hook.name, name) == 0;
  });
}

}  // namespace ebbtide::preload
