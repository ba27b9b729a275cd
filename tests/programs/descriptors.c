// A program that takes every descriptor for its own.
#include <dlfcn.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/uio.h>

#include "harness.h"

enum { kSize = 8 * MIB };

static int top(void) {
  struct rlimit limit;
  CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
  return limit.rlim_cur < 1024 ? limit.rlim_cur : 1024;
}

static void check_paging(char* data) {
  CHECK(has_pattern(data, kSize, 0) && has_pattern(page_out(fill(data, kSize), kSize), kSize, 0));
}

CASE(closing_them_all) {
  char* data = out_pattern(kSize);
  for (int number = 3; number < top(); ++number) close(number), syscall(SYS_close, number);
  check_paging(data);
#if __GLIBC_PREREQ(2, 34)
  const int own[] = {dup(0), fcntl(0, F_DUPFD, top() - 2)};
  closefrom(3);
  FAILS(close(own[0]), EBADF);
  FAILS(close(own[1]), EBADF);
  check_paging(data);
  const int high = fcntl(0, F_DUPFD, top() - 2);
  if (close_range(3, ~0u, 0) == 0) FAILS(close(high), EBADF);
  check_paging(data);
#endif
}

CASE(reusing_their_numbers) {
  char* data = out_pattern(kSize);
  const int file = pattern_file("data", 100);
  for (int number = top() - 64; number < top(); ++number) {
    CHECK((number % 2 == 0 ? dup2(file, number) : dup3(file, number, 0)) == number);
  }
  check_paging(data);
  struct stat found;
  for (int number = top() - 64; number < top(); ++number) {
    CHECK(fstat(number, &found) == 0 && found.st_size == 100);
  }
  CHECK(yields_pattern(file, 100));
}

CASE(using_numbers_after_closing_them) {
  char* data = out_pattern(kSize);
  static _Alignas(4096) char junk[4096];
  for (int number = 3; number < top(); ++number) {
    close(number);
    FAILS(write(number, junk, sizeof junk), EBADF);
    FAILS(pwrite(number, junk, sizeof junk, 0), EBADF);
    FAILS(writev(number, &(struct iovec){junk, sizeof junk}, 1), EBADF);
    FAILS(ftruncate(number, 0), EBADF);
    FAILS(fcntl(number, F_SETFL, O_APPEND), EBADF);
    FAILS(dup(number), EBADF);
    FAILS(fstat(number, &(struct stat){0}), EBADF);
    CHECK(fdopen(number, "w") == NULL);
  }
  check_paging(data);
}

// Past every hook, as a raw system call would do it.
SCENE(replacing_them_unseen) {
  char* data = out_pattern(kSize);
  const int file = pattern_file(arguments[0], 100);
  int (*raw_dup2)(int, int) = dlsym(dlopen("libc.so.6", RTLD_LAZY), "__dup2");
  for (int number = top() - 64; number < top(); ++number) CHECK(raw_dup2(file, number) == number);
  check_paging(data);
}
