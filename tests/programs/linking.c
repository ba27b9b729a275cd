// Looking symbols up, beside the tracer.
#include <dlfcn.h>

#include "harness.h"

enum { kSize = 256 * KIB };

SCENE(calls_pass_both_interposers) {
  const int* traced = dlsym(RTLD_DEFAULT, "traced_calls");
  const int file = pattern_file("data", kSize);
  char* to = out_zeros(kSize);
  int before = *traced;
  CHECK(read(file, to, kSize) == kSize && has_pattern(to, kSize, 0) && *traced > before);
  to = out_zeros(kSize), before = *traced;
  CHECK(pread(file, to, kSize, 0) == kSize && has_pattern(to, kSize, 0) && *traced > before);
  before = *traced;
  CHECK(write(file, page_out(to, kSize), kSize) == kSize && *traced > before);
  CHECK(lseek(file, kSize, SEEK_SET) == kSize && yields_pattern(file, kSize));

  // As ctypes does it.
  __typeof(&pwrite) found = dlsym(dlopen("libc.so.6", RTLD_LAZY), "pwrite");
  CHECK(found(file, page_out(to, kSize), kSize, 0) == kSize);
  CHECK(dlsym(RTLD_DEFAULT, "no_such_name") == NULL && strstr(dlerror(), "no_such_name") != NULL);

  void* (*load_neighbour)(const char*) = dlsym(RTLD_DEFAULT, "load_neighbour");
  CHECK(dlopen(arguments[0], RTLD_NOW) == NULL && load_neighbour(arguments[0]) != NULL);
}

SCENE(deep_binding) { CHECK(dlopen(arguments[0], RTLD_NOW | RTLD_DEEPBIND) != NULL); }
