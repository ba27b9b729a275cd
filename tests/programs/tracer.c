// Another interposer, as profilers are. It may come before or after ebbtide's.
#include <dlfcn.h>
#include <sys/syscall.h>
#include <unistd.h>

int traced_calls;

#define WRAP(result, name, parameters, call) \
  result name parameters {                   \
    ++traced_calls;                          \
    return call;                             \
  }
#define FROM(handle, name) ((__typeof(&name))dlsym(handle, #name))

WRAP(ssize_t, read, (int file, void* to, size_t size), FROM(RTLD_NEXT, read)(file, to, size))
WRAP(ssize_t, pread, (int file, void* to, size_t size, off_t at),
     FROM(dlopen("libc.so.6", RTLD_LAZY), pread)(file, to, size, at))
WRAP(ssize_t, write, (int file, const void* from, size_t size),
     syscall(SYS_write, file, from, size))

// Only this library's own search path leads to it.
void* load_neighbour(const char* name) {
  void* volatile handle = dlopen(name, RTLD_NOW);
  return handle;
}
