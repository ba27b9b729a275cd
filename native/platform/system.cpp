#include "platform/system.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace ebbtide::sys {

Gate gate = ::syscall;

Nanoseconds now() {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

Nanoseconds thread_time() {
  timespec time{};
  call(SYS_clock_gettime, CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * kSecond + time.tv_nsec;
}

void sleep(Nanoseconds duration) {
  const timespec time{duration / kSecond, duration % kSecond};
  call(SYS_nanosleep, &time, nullptr);
}

long process_id() { return call(SYS_getpid); }
long parent_process_id() { return call(SYS_getppid); }
long thread_id() { return call(SYS_gettid); }

}  // namespace ebbtide::sys
