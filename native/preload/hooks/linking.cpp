// dlsym() and dlopen(), by which a program could reach libc without passing our hooks.
#include <dlfcn.h>

#include "preload/hooks/drivers.hpp"
#include "preload/memory/thread_cache.hpp"
#include "preload/signals/deferral.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

void* our_hook(const char* name) {
  return look_up(dlopen(library_path(), RTLD_LAZY | RTLD_NOLOAD), name);
}

// A program that asks whether libc has a function must not find a hook with nothing behind it. It
// would pass over its own way for an older libc, as Java has for fstatat64().
__attribute__((noinline)) void* look_up_missing(void* handle, const char* name) {
  void* function = look_up(handle, name);
  return function != nullptr && function == our_hook(name) ? look_up(RTLD_NEXT, name) : function;
}

// ctypes.CDLL("libc.so.6") and the like ask one library for a function. They get our hook for it.
__attribute__((noinline)) void* look_up_in_library(void* handle, const char* name) {
  void* function = look_up(handle, name);
  if (function == nullptr) return nullptr;
  if (!is_replaced(name, function)) return redirect_driver_call(name, function);
  // Ask this library, since the first definition in the process may be the caller's own wrapper.
  return our_hook(name);
}

__attribute__((noinline)) void warn_of_deep_binding(const char* path) {
  if (path == nullptr || !has_job()) return;
  const SignalsDeferred deferred;
  stop_caching();  // the library will hand the program's blocks straight to glibc's free()
  static std::atomic<bool> said;
  Text words;
  words << "warning: " << path
        << " is loaded with RTLD_DEEPBIND, and so passes the pager by: its memory is not paged, "
           "and it may fail on paged memory. Load it without that flag.";
  say_once(said, words.c_str());
}

}  // namespace

// libc interprets the two pseudo-handles by the return address, so this must end in a tail call.
EXPORT(void*, dlsym, (void* handle, const char* name))
void* hook_dlsym(void* handle, const char* name) {
  LookUp find = handle == RTLD_NEXT || handle == RTLD_DEFAULT ? libc_dlsym() : &look_up_in_library;
  if (handle != RTLD_NEXT && is_missing_from_this_libc(name)) find = &look_up_missing;
  return find(handle, name);
}

// libc uses the search path of the caller, so this too must end in a tail call.
HOOK(void*, dlopen, (const char* path, int flags)) {
  if ((flags & RTLD_DEEPBIND) != 0) warn_of_deep_binding(path);
  return NEXT(dlopen)(path, flags);
}

}  // namespace ebbtide::preload
