#include "preload/hook.hpp"

#include <dlfcn.h>

#include <cerrno>
#include <cstring>
#include <span>
#include <string_view>

#include "preload/drivers.hpp"
#include "preload/process.hpp"
#include "preload/report.hpp"

// The linker defines these around the section.
extern "C" __attribute__((visibility("hidden"))) ebbtide::preload::Hook first_hook[] __asm__(
    "__start_ebbtide_hooks");
extern "C" __attribute__((visibility("hidden"))) ebbtide::preload::Hook last_hook[] __asm__(
    "__stop_ebbtide_hooks");

namespace ebbtide::preload {
namespace {

using LookUp = void* (*)(void*, const char*);

std::span<Hook> hooks() { return {first_hook, last_hook}; }

LookUp libc_dlsym() {
  static std::atomic<void*> found;
  for (const char* version : {"GLIBC_2.34", "GLIBC_2.2.5", "GLIBC_2.17"}) {
    if (found.load(std::memory_order_relaxed) != nullptr) break;
    found = dlvsym(RTLD_NEXT, "dlsym", version);
  }
  return reinterpret_cast<LookUp>(found.load(std::memory_order_relaxed));
}

// ctypes.CDLL("libc.so.6") and the like ask one library for a function, and would pass us by.
__attribute__((noinline)) void* look_up_in_library(void* handle, const char* name) {
  void* function = look_up(handle, name);
  if (function == nullptr) return nullptr;
  for (Hook& hook : hooks()) {
    if (hook.resolved.load(std::memory_order_relaxed) == function &&
        std::strcmp(hook.name, name) == 0) {
      // Not the first definition of all, which may be the very caller's wrapper.
      return look_up(dlopen(library_path(), RTLD_LAZY | RTLD_NOLOAD), name);
    }
  }
  return redirect_driver_call(name, function);
}

__attribute__((noinline)) void warn_of_deep_binding(const char* path) {
  if (path == nullptr || job_reference() == nullptr) return;
  static std::atomic<bool> said;
  Text words;
  words << "warning: " << path
        << " is loaded with RTLD_DEEPBIND, and so passes the pager by: its memory is not paged, "
           "and its system calls fail on paged memory. Load it without that flag.";
  say_once(said, words.c_str());
}

}  // namespace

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
  // Before glibc 2.36, dlsym finds the oldest version, whose objects are of another type.
  const std::string_view wanted = name;
  void* function = nullptr;
  if (wanted.starts_with("pthread_cond_")) function = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.2");
  if (wanted.starts_with("timer_")) function = dlvsym(RTLD_NEXT, name, "GLIBC_2.3.3");
  if (function == nullptr) function = look_up(RTLD_NEXT, name);
  if (function == nullptr) function = reinterpret_cast<void*>(&missing_from_this_libc);
  resolved = function;
  errno = saved_errno;
  return function;
}

void resolve_hooks() {
  for (Hook& hook : hooks()) hook.next();
  dlerror();
}

// The two pseudo-handles depend on who calls, so this must end in a jump, not a call.
EXPORT(void*, dlsym, (void* handle, const char* name))
void* hook_dlsym(void* handle, const char* name) {
  const LookUp find =
      handle == RTLD_NEXT || handle == RTLD_DEFAULT ? libc_dlsym() : &look_up_in_library;
  return find(handle, name);
}

// The search path is the caller's, so this too must end in a jump.
HOOK(void*, dlopen, (const char* path, int flags)) {
  if ((flags & RTLD_DEEPBIND) != 0) warn_of_deep_binding(path);
  return NEXT(dlopen)(path, flags);
}

}  // namespace ebbtide::preload
