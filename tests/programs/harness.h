// Each program here is a list of cases, and runs the one that its first argument names.
//
// A CASE must pass both on the stock system and under ebbtide, so the kernel is the judge of what
// it expects. A SCENE ends in some other way, which its Python test knows.
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

// These let the programs build against glibc 2.28.
#if !__GLIBC_PREREQ(2, 30)
#define gettid() ((pid_t)syscall(SYS_gettid))
#define getdents64(...) syscall(SYS_getdents64, __VA_ARGS__)
#endif
#ifndef AT_MINSIGSTKSZ
#define AT_MINSIGSTKSZ 51
#endif

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))

#define CHECK(condition)                                                                   \
  do {                                                                                     \
    if (!(condition)) {                                                                    \
      dprintf(2, "%s:%d: failed: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno); \
      _exit(1);                                                                            \
    }                                                                                      \
  } while (0)
#define FAILS(call, error) CHECK((long)(call) == -1 && errno == (error))

struct named_case {
  const char* name;
  void (*body)(void);
};
static struct named_case cases[64];
static size_t case_count;
static char** arguments;  // those after the case's name

#define CASE(name)                                            \
  static void name(void);                                     \
  __attribute__((constructor)) static void add_##name(void) { \
    cases[case_count++] = (struct named_case){#name, name};   \
  }                                                           \
  static void name(void)
#define SCENE(name) CASE(name)

int main(int count, char** words) {
  CHECK(count >= 2);
  arguments = words + 2;
  for (size_t index = 0; index < case_count; ++index) {
    if (strcmp(cases[index].name, words[1]) != 0) continue;
    cases[index].body();
    return 0;
  }
  CHECK(!"no such case");
}

static inline bool is_paged(void) {
  static int known = -1;  // some cases clear the environment
  if (known < 0) known = getenv("EBBTIDE_JOB") != NULL;
  return known;
}

static inline size_t base_page(void) { return sysconf(_SC_PAGESIZE); }

// Never zero, and with a period that no page size divides.
static inline unsigned char pattern_at(size_t offset) { return 1 + offset % 251; }

static inline void* fill(void* start, size_t size) {
  for (size_t at = 0; at < size; ++at) ((unsigned char*)start)[at] = pattern_at(at);
  return start;
}

static inline bool has_pattern(const void* start, size_t size, size_t offset) {
  for (size_t at = 0; at < size; ++at) {
    if (((const unsigned char*)start)[at] != pattern_at(offset + at)) return false;
  }
  return true;
}

static inline bool is_all(const void* start, size_t size, unsigned char value) {
  for (size_t at = 0; at < size; ++at) {
    if (((const unsigned char*)start)[at] != value) return false;
  }
  return true;
}

// Large enough to be managed, and with pages of its own under --torture.
static inline void* block(size_t size) {
  void* start = aligned_alloc(64 * KIB, (size + 64 * KIB - 1) / (64 * KIB) * 64 * KIB);
  CHECK(start != NULL);
  return start;
}

static inline size_t resident_bytes(const void* start, size_t size) {
  size_t bytes = 0;
  const uintptr_t end = (uintptr_t)start + size;
  for (uintptr_t at = (uintptr_t)start / base_page() * base_page(); at < end; at += base_page()) {
    unsigned char state = 0;
    if (mincore((void*)at, 1, &state) == 0 && (state & 1) != 0) bytes += base_page();
  }
  return bytes;
}

// Writes to ever more of other memory, until the range has left or `max_mib` MiB have not done it.
static inline bool press_out(const void* start, size_t size, size_t max_mib) {
  volatile char* ballast[max_mib];
  size_t count = 0;
  while (count < max_mib && resident_bytes(start, size) != 0) {
    ballast[count++] = block(MIB);
    for (size_t index = count % 8 == 0 ? 0 : count - 1; index < count; ++index) {
      for (size_t at = 0; at < MIB; at += 16 * KIB) ballast[index][at] = 1;
    }
  }
  const bool has_left = resident_bytes(start, size) == 0;
  while (count > 0) free((void*)ballast[--count]);
  return has_left;
}

// Fails the case unless the range really leaves.
static inline void* page_out(void* start, size_t size) {
  if (is_paged()) CHECK(press_out(start, size, 96));
  return start;
}

// Fails the case if pressure that evicts a later block takes any of the range.
static inline void check_stays(const void* start, size_t size) {
  void* later_block = page_out(fill(block(64 * KIB), 64 * KIB), 64 * KIB);
  CHECK(!press_out(start, size, 16) && resident_bytes(start, size) >= size);
  free(later_block);
}

static inline void* out_zeros(size_t size) { return page_out(memset(block(size), 0, size), size); }
static inline void* out_pattern(size_t size) { return page_out(fill(block(size), size), size); }
static inline void* out_copy(const void* value, size_t size) {
  return page_out(memcpy(block(size), value, size), size);
}
static inline char* out_text(const char* text) { return out_copy(text, strlen(text) + 1); }
#define OUT(type) ((type*)out_zeros(sizeof(type)))
#define OUT_VALUE(type, ...) ((type*)out_copy(&(type){__VA_ARGS__}, sizeof(type)))

// A file in the working directory that holds the pattern.
static inline int pattern_file(const char* name, size_t size) {
  static unsigned char period[251 * 1024];
  fill(period, sizeof period);
  const int file = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
  for (size_t done = 0; done < size; done += sizeof period) {
    const size_t part = size - done < sizeof period ? size - done : sizeof period;
    CHECK(pwrite(file, period, part, done) == (ssize_t)part);
  }
  return file;
}

// Reads `size` bytes of the pattern through memory that is not managed.
static inline bool yields_pattern(int descriptor, size_t size) {
  unsigned char part[16 * KIB];
  for (size_t done = 0; done < size;) {
    const ssize_t got =
        read(descriptor, part, size - done < sizeof part ? size - done : sizeof part);
    if (got <= 0 || !has_pattern(part, got, done)) return false;
    done += got;
  }
  return true;
}

static inline pthread_t spawn(void* (*body)(void*), void* argument) {
  pthread_t thread;
  CHECK(pthread_create(&thread, NULL, body, argument) == 0);
  return thread;
}

static inline void* join(pthread_t thread) {
  void* result;
  CHECK(pthread_join(thread, &result) == 0);
  return result;
}

static inline int status_of(pid_t child) {
  int status;
  CHECK(waitpid(child, &status, 0) == child);
  return status;
}

// Waits until the thread has published its id and sleeps in the system call `number`.
static inline void await_call(const atomic_int* thread, long number) {
  for (long current = -1; current != number; usleep(1000)) {
    char path[64], text[32] = "";
    snprintf(path, sizeof path, "/proc/self/task/%d/syscall", *thread);
    const int file = open(path, O_RDONLY);
    if (read(file, text, sizeof text - 1) > 0 && text[0] != 'r') current = atol(text);
    close(file);
  }
}
