#include "base/system.hpp"

#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <ctime>

namespace ebbtide::sys {

Gate gate = ::syscall;

std::size_t page_size() { return getauxval(AT_PAGESZ); }

void* map_private(std::size_t bytes) {
  const long start = call(SYS_mmap, 0, bytes, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start < 0) return nullptr;
  // Tables are sparse: a huge page for each touched entry would eat the budget.
  call(SYS_madvise, start, bytes, MADV_NOHUGEPAGE);
  return bytes_at(start);
}

void unmap(void* start, std::size_t bytes) { call(SYS_munmap, start, bytes); }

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

}  // namespace ebbtide::sys
