// Preloaded behind ebbtide, this makes its spill file as slow as one disk of 250 MB/s.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/aio_abi.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>

static const long kNanosecondsPerByte = 4, kSecond = 1000000000;
static long (*next)(long, ...);
static _Atomic long busy_until;

__attribute__((constructor)) static void find_next(void) { next = dlsym(RTLD_NEXT, "syscall"); }

static void take_turn(long bytes) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  const long now = time.tv_sec * kSecond + time.tv_nsec;
  long before = busy_until, after;
  do {
    after = (before > now ? before : now) + bytes * kNanosecondsPerByte;
  } while (!atomic_compare_exchange_weak(&busy_until, &before, after));
  time = (struct timespec){after / kSecond, after % kSecond};
  clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, 0);
}

long syscall(long number, ...) {
  va_list list;
  long words[6];
  va_start(list, number);
  for (int index = 0; index < 6; ++index) words[index] = va_arg(list, long);
  va_end(list);
  if (next == 0) find_next();
  // The engine then makes each transfer by itself.
  if (number == SYS_io_submit && (*(struct iocb**)words[2])->aio_lio_opcode != IOCB_CMD_POLL) return errno = EAGAIN, -1;
  if ((number == SYS_pread64 || number == SYS_pwrite64) && words[2] >= 4096) take_turn(words[2]);
  return next(number, words[0], words[1], words[2], words[3], words[4], words[5]);
}
