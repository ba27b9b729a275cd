// Preloaded behind ebbtide, whose engine makes all its system calls through the next syscall().
//
// FAULT is "KIND N STICKY LARGEST": the Nth call of that kind goes wrong, and all later ones too if
// STICKY is 1. Calls for more than LARGEST bytes do not count. The first fault prints "fault
// fired". The kind "clock" has processor time run at N hundredths of its speed. The kind
// "slow" has transfers take turns, at N nanoseconds a byte.
#include <dlfcn.h>
#include <errno.h>
#include <linux/aio_abi.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

static long (*next)(long, ...);
static char kind[16];
static int nth, sticky;
static long largest;

__attribute__((constructor)) static void read_settings(void) {
  next = dlsym(RTLD_NEXT, "syscall");
  if (sscanf(getenv("FAULT"), "%15s %d %d %ld", kind, &nth, &sticky, &largest) != 4) abort();
}

static bool fires(const char* this_kind) {
  static atomic_int count;
  if (strcmp(kind, this_kind) != 0) return false;
  const int number = ++count;
  if (number == nth) next(SYS_write, 2, "fault fired\n", 12);
  return number == nth || (sticky && number > nth);
}

static long read_scaled_clock(long clock, struct timespec* time) {
  const long result = next(SYS_clock_gettime, clock, time);
  const long nanoseconds = (time->tv_sec * 1000000000 + time->tv_nsec) * nth / 100;
  *time = (struct timespec){nanoseconds / 1000000000, nanoseconds % 1000000000};
  return result;
}

static void wait_for_disk(long bytes) {
  static atomic_flag busy = ATOMIC_FLAG_INIT;
  while (atomic_flag_test_and_set(&busy)) next(SYS_nanosleep, &(struct timespec){0, 100000}, NULL);
  next(SYS_nanosleep, &(struct timespec){0, bytes * nth}, NULL);
  atomic_flag_clear(&busy);
}

long syscall(long number, long a, long b, long c, long d, long e, long f) {
  if (number == SYS_clock_gettime && strcmp(kind, "clock") == 0) {
    return read_scaled_clock(a, (struct timespec*)b);
  }
  // Without asynchronous I/O, every transfer is a call that can go wrong here.
  if (number == SYS_io_submit && ((struct iocb**)c)[0]->aio_lio_opcode != IOCB_CMD_POLL) return errno = EAGAIN, -1;
  const bool maps = number == SYS_mmap || number == SYS_mremap || number == SYS_mprotect;
  const bool reads = number == SYS_pread64 && c >= 4096;  // smaller reads are of /proc
  const bool writes = number == SYS_pwrite64;
  if ((maps ? b : c) > largest) return next(number, a, b, c, d, e, f);
  if (number == SYS_madvise && c == MADV_WIPEONFORK && fires("wipe")) return errno = EINVAL, -1;
  if ((reads || writes) && strcmp(kind, "slow") == 0) wait_for_disk(c);
  if (maps && fires("mapping")) return errno = ENOMEM, -1;
  if (reads && fires("read")) return errno = EIO, -1;
  if (writes && fires("write")) return errno = ENOSPC, -1;
  if (number == SYS_fallocate && fires("growth")) return errno = ENOSPC, -1;
  if ((reads || writes) && fires("interruption")) return errno = EINTR, -1;
  if ((reads || writes) && c > 512 * 1024 && fires("short")) c = 512 * 1024;
  if (writes && fires("lost_write")) return c;
  const long result = next(number, a, b, c, d, e, f);
  if (reads && result > 0 && fires("flipped_bit")) ((char*)b)[result / 2] ^= 4;
  return result;
}
