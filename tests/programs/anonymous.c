// Anonymous mappings, as allocators, coroutines and compilers use them.
#include <dlfcn.h>
#include <linux/userfaultfd.h>
#include <malloc.h>
#include <setjmp.h>
#include <sys/ioctl.h>
#include <ucontext.h>

#include "harness.h"

#define GIB ((size_t)1 << 30)
enum { kReadWrite = PROT_READ | PROT_WRITE, kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS };

static char* map_at(void* start, size_t size, int protection, int flags) {
  char* mapped = mmap(start, size, protection, kAnonymous | flags, -1, 0);
  CHECK(mapped != MAP_FAILED);
  return mapped;
}
static char* map(size_t size) { return map_at(NULL, size, kReadWrite, 0); }

static void check_is_paged(char* start, size_t size) {
  CHECK(has_pattern(page_out(fill(start, size), size), size, 0));
}

static void check_is_not_paged(char* start, size_t size) {
  fill(start, size);
  if (is_paged()) check_stays(start, size);
  CHECK(has_pattern(start, size, 0));
}

static long status_field(const char* name) {
  char text[4096] = "";
  const int file = open("/proc/self/status", O_RDONLY);
  CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
  return atol(strstr(text, name) + strlen(name));
}

static sigjmp_buf probing;
static void leave_probe(int signal) { siglongjmp(probing, signal); }

static bool crashes(const char* address) {
  signal(SIGSEGV, leave_probe);
  if (sigsetjmp(probing, 1) != 0) return true;
  (void)*(const volatile char*)address;
  return false;
}

CASE(every_way_to_map_is_paged) {
  check_is_paged(map(MIB), MIB);
  check_is_paged(mmap64(NULL, MIB, kReadWrite, kAnonymous | MAP_POPULATE, -1, 0), MIB);
  check_is_paged((char*)syscall(SYS_mmap, NULL, MIB, kReadWrite, kAnonymous, -1, 0L), MIB);
}

CASE(the_first_mapping_shows_nothing_of_a_freed_block) {
  free(fill(block(8 * MIB), 8 * MIB));
  char* start = map(8 * MIB);
  CHECK(is_all(start, 8 * MIB, 0));
  check_is_paged(start, 8 * MIB);
}

CASE(huge_reservations_cost_nothing) {
  fill(map(MIB), MIB);
  const long before = status_field("RssAnon:") + status_field("VmPTE:");
  char* writable = map_at(NULL, 4 * GIB, kReadWrite, MAP_NORESERVE);
  char* first = map_at(NULL, 4 * GIB, PROT_NONE, 0);
  for (int count = 0; count < 12; ++count) map_at(NULL, 8 * GIB, PROT_NONE, 0);
  CHECK(mprotect(writable, 4 * GIB, PROT_READ) == 0 &&
        mprotect(writable, 4 * GIB, kReadWrite) == 0);
  CHECK(madvise(writable, 4 * GIB, MADV_DONTNEED) == 0);
  CHECK(status_field("RssAnon:") + status_field("VmPTE:") - before < 256);
  CHECK(mprotect(first + 3 * GIB, MIB, kReadWrite) == 0);
  check_is_paged(first + 3 * GIB, MIB);
  check_is_paged(writable + 4 * GIB - MIB, MIB);
  check_is_paged(map(MIB), MIB);
}

CASE(a_reservation_too_large_to_page_still_works) {
  check_is_paged(map(MIB), MIB);
  char* start = map_at(NULL, 200 * GIB, PROT_NONE, MAP_NORESERVE);
  CHECK(crashes(start) && mprotect(start + GIB, MIB, kReadWrite) == 0);
  CHECK(has_pattern(fill(start + GIB, MIB), MIB, 0) && munmap(start, 200 * GIB) == 0);
}

CASE(commits_and_guard_pages_keep_nothing_in_memory) {
  const size_t page = base_page(), size = 32 * MIB;
  char* start = map_at(NULL, size, PROT_NONE, 0);
  for (char* at = start + page; at < start + size; at += 2 * MIB) {
    CHECK(mprotect(at, 3 * page, kReadWrite) == 0);
    map_at(at + 4 * page, page, kReadWrite, MAP_FIXED)[0] = 7;
    fill(at, 3 * page);
    map_at(at + 2 * page, page, PROT_NONE, MAP_FIXED);
    CHECK(mprotect(at + page, page, PROT_READ) == 0);
  }
  page_out(start, size);
  for (char* at = start + page; at < start + size; at += 2 * MIB) {
    CHECK(has_pattern(at, 2 * page, 0) && at[4 * page] == 7);
    CHECK(crashes(at - 1) && crashes(at + 2 * page) && crashes(at + 5 * page));
  }
}

CASE(trimming_aligns_a_mapping) {
  const size_t size = 4 * MIB, mapped = 2 * size - base_page();
  map(64 * KIB + base_page());
  char* start = map(mapped);
  char* aligned = (char*)(((uintptr_t)start + size - 1) / size * size);
  char* end = aligned + size;
  CHECK(aligned == start || (munmap(start, aligned - start) == 0 && crashes(aligned - 1)));
  CHECK(end == start + mapped || (munmap(end, start + mapped - end) == 0 && crashes(end)));
  check_is_paged(aligned, size);
}

CASE(a_mapping_that_keeps_growing_stays_paged) {
  size_t size = 64 * KIB;
  char* start = fill(map(size), size);
  for (; size < 4 * MIB; size *= 2) {
    map(size);  // so that it has to move
    start = mremap(start, size, 2 * size, MREMAP_MAYMOVE);
    CHECK(start != MAP_FAILED && has_pattern(start, size, 0) && is_all(start + size, size, 0));
    check_is_paged(start, 2 * size);
  }
}

CASE(a_mapping_moves_to_and_from_a_file_mapping) {
  enum { kMoveTo = MREMAP_MAYMOVE | MREMAP_FIXED };
  char* file = mmap(NULL, 4 * MIB, kReadWrite, MAP_PRIVATE, pattern_file("data", 4 * MIB), 0);
  char* zeros = map(8 * MIB);
  page_out(memset(zeros, 7, 2 * MIB), 2 * MIB);
  CHECK(mremap(file, 2 * MIB, 2 * MIB, kMoveTo, zeros + 4 * MIB) == zeros + 4 * MIB);
  CHECK(mremap(zeros, 2 * MIB, 2 * MIB, kMoveTo, file) == file);
  CHECK(is_all(file, 2 * MIB, 7) && has_pattern(zeros + 4 * MIB, 2 * MIB, 0) && crashes(zeros));
}

CASE(a_hint_that_may_matter_is_followed) {
  check_is_paged(map(MIB), MIB);
  char* const low = (char*)GIB;
  CHECK(map_at(low, MIB, kReadWrite, MAP_NORESERVE) == low);
}

// Some kernels have too few address bits to follow these hints.
CASE(a_scattering_hint_is_passed_over_unless_the_program_insists) {
  char* hint = (char*)(2048 * GIB);
  char* start = map_at(hint, MIB, kReadWrite, MAP_NORESERVE);
  check_is_paged(start, MIB);
  CHECK(munmap(start, MIB) == 0);
  if (map_at(hint, MIB, kReadWrite, MAP_NORESERVE) == hint) return;
  FAILS(mmap(hint, MIB, kReadWrite, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0), ENOMEM);
}

CASE(stacks_code_and_shared_memory_stay_with_the_kernel) {
  const size_t size = 256 * KIB;
  check_is_not_paged(map_at(NULL, size, kReadWrite, MAP_STACK), size);
  check_is_not_paged(map_at(NULL, size, kReadWrite, MAP_GROWSDOWN), size);
  check_is_not_paged(map_at(NULL, size, kReadWrite | PROT_EXEC, 0), size);
  check_is_not_paged(mmap(NULL, size, kReadWrite, MAP_SHARED | MAP_ANONYMOUS, -1, 0), size);
  char* guarded = map(size + base_page());
  CHECK(mprotect(guarded, base_page(), PROT_NONE) == 0 && crashes(guarded));
  check_is_not_paged(guarded + base_page(), size);
}

CASE(code_runs_where_it_was_written) {
#ifdef __x86_64__
  const unsigned char returns_42[] = {0xb8, 42, 0, 0, 0, 0xc3};
#else
  const uint32_t returns_42[] = {0x52800540, 0xd65f03c0};
#endif
  char* start = fill(map(MIB), MIB);
  char* code = memcpy(start + MIB / 2, returns_42, sizeof returns_42);
  page_out(start, MIB);
  CHECK(mprotect(code, base_page(), PROT_READ | PROT_EXEC) == 0);
  __builtin___clear_cache(code, code + sizeof returns_42);
  CHECK(has_pattern(page_out(start, MIB / 2), MIB / 2, 0) && ((int (*)(void))code)() == 42);
}

static volatile sig_atomic_t ticks;
static void count_tick(int signal) { ++ticks; }

static void descend(int depth) {
  char frame[8 * KIB];
  fill(frame, sizeof frame);
  free(memset(block(64 * KIB), 1, 64 * KIB));
  raise(SIGUSR1);
  if (depth != 0) descend(depth - 1);
  CHECK(has_pattern(frame, sizeof frame, 0));
}

static void run_deep_coroutine(void) {
  descend(300);
  const pid_t child = fork();
  if (child == 0) _exit(0);
  CHECK(status_of(child) == 0);
}

// With libc's own makecontext(), nothing announces the stack, as with Boost.Context.
static void run_on_plain_mapping(void (*body)(void)) {
  void (*make)(ucontext_t*, void (*)(void), int) =
      dlsym(dlopen("libc.so.6", RTLD_NOW | RTLD_NOLOAD), "makecontext");
  check_is_paged(map(MIB), MIB);
  signal(SIGUSR1, count_tick);
  ucontext_t caller, coroutine;
  CHECK(getcontext(&coroutine) == 0);
  coroutine.uc_stack = (stack_t){.ss_sp = memset(map(4 * MIB), 1, 4 * MIB), .ss_size = 4 * MIB};
  coroutine.uc_link = &caller;
  make(&coroutine, body, 0);
  CHECK(swapcontext(&caller, &coroutine) == 0);
}

CASE(a_coroutine_runs_on_a_plain_mapping) {
  run_on_plain_mapping(run_deep_coroutine);
  CHECK(ticks == 301);
}

static atomic_bool is_spinning;

static void spin_until_tick(void) {
  is_spinning = true;
  while (ticks == 0) {
  }
}

static void* evict_and_signal(void* thread) {
  while (!is_spinning) usleep(1000);
  free(block(64 * KIB));
  CHECK(pthread_kill((pthread_t)thread, SIGUSR1) == 0);
  return NULL;
}

CASE(a_signal_arrives_on_a_stack_that_has_left) {
  const pthread_t sender = spawn(evict_and_signal, (void*)pthread_self());
  run_on_plain_mapping(spin_until_tick);
  join(sender);
}

CASE(the_programs_own_userfaultfd_sees_its_faults) {
  enum { kUserModeOnly = 1 };
  char* start = map(MIB);
  check_is_paged(start, MIB / 2);
  const int faults = syscall(SYS_userfaultfd, kUserModeOnly);
  if (faults < 0) return;  // many sandboxes refuse it
  struct uffdio_api api = {.api = UFFD_API, .features = UFFD_FEATURE_SIGBUS};
  struct uffdio_register range = {{(uintptr_t)start, MIB}, UFFDIO_REGISTER_MODE_MISSING};
  CHECK(ioctl(faults, UFFDIO_API, &api) == 0 && ioctl(faults, UFFDIO_REGISTER, &range) == 0);
  signal(SIGBUS, leave_probe);
  out_pattern(MIB);
  CHECK(has_pattern(start, MIB / 2, 0) && crashes(start + MIB - 1));
}

static void* page_something(void* result) {
  check_is_paged(map(MIB), MIB);
  return result;
}

CASE(a_thread_runs_on_a_plain_mapping) {
  pthread_attr_t attributes;
  pthread_t thread;
  CHECK(pthread_attr_init(&attributes) == 0);
  CHECK(pthread_attr_setstack(&attributes, map(128 * MIB), 128 * MIB) == 0);
  CHECK(pthread_create(&thread, &attributes, page_something, &thread) == 0);
  CHECK(join(thread) == &thread);
}

CASE(the_calls_start_no_thread_and_use_no_malloc) {
  const int in_use = mallinfo().uordblks;
  char* start = memset(map(16 * MIB), 1, 16 * MIB);
  CHECK(mprotect(start, MIB, PROT_READ) == 0 && madvise(start + MIB, MIB, MADV_DONTNEED) == 0);
  CHECK(mremap(start + 2 * MIB, MIB, 2 * MIB, MREMAP_MAYMOVE) != MAP_FAILED);
  CHECK(status_field("Threads:") == 1 && mallinfo().uordblks == in_use);
  check_is_paged(start + 4 * MIB, MIB);
}

static pthread_mutex_t allocator_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_done;
static void lock_allocator(void) { pthread_mutex_lock(&allocator_lock); }
static void unlock_allocator(void) { pthread_mutex_unlock(&allocator_lock); }

// Its mappings share pages with those of the other threads.
static void* allocate_until_done(void* number) {
  unsigned seed = (uintptr_t)number;
  const size_t page = base_page();
  const int sink = open("/dev/zero", O_RDONLY);
  for (int round = 0; round < 30 || !is_done; ++round) {
    const size_t size = 64 * KIB + rand_r(&seed) % 8 * page;
    lock_allocator();
    char* start = map(size);
    start[size - 1] = 0;
    unlock_allocator();
    CHECK(is_all(start, size, 0) &&
          mprotect(fill(start, size) + size - page, page, PROT_READ) == 0);
    free(block(64 * KIB));
    CHECK(has_pattern(start, size, 0) && read(sink, start, page) == (ssize_t)page);
    CHECK(madvise(start + page, page, MADV_DONTNEED) == 0 && is_all(start, 2 * page, 0));
    CHECK(has_pattern(start + 2 * page, size - 2 * page, 2 * page) && munmap(start, size) == 0);
  }
  return NULL;
}

CASE(threads_map_under_a_lock_while_another_forks) {
  char* kept = map(MIB);
  check_is_paged(kept, MIB);
  CHECK(pthread_atfork(lock_allocator, unlock_allocator, unlock_allocator) == 0);
  pthread_t threads[4];
  for (size_t index = 0; index < COUNT(threads); ++index) {
    threads[index] = spawn(allocate_until_done, (void*)index);
  }
  for (int round = 0; round < 10; ++round) {
    const pid_t child = fork();
    if (child == 0) _exit(has_pattern(kept, MIB, 0) && is_all(map(MIB), MIB, 0) ? 0 : 1);
    CHECK(status_of(child) == 0);
  }
  is_done = true;
  for (size_t index = 0; index < COUNT(threads); ++index) join(threads[index]);
}

// Each way to give memory back gets several times the budget.
SCENE(gives_everything_back) {
  const size_t size = 8 * MIB;
  char* reserved = map(96 * size);
  for (int round = 0; round < 96; ++round) {
    char* start = reserved + round * size;
    for (size_t at = 0; at < size; at += 64 * KIB) start[at] = 1;
    if (round % 4 == 0) CHECK(munmap(start, size) == 0);
    if (round % 4 == 1) CHECK(madvise(start, size, MADV_DONTNEED) == 0);
    if (round % 4 == 2) CHECK(madvise(start, size, MADV_FREE) == 0);
    if (round % 4 == 3) map_at(start, size, PROT_NONE, MAP_FIXED);
  }
}

// Random touches split the pages, and then half of the arenas go.
SCENE(uses_small_arenas) {
  enum { kArenas = 128, kWords = MIB / sizeof(unsigned) };
  unsigned *arenas[kArenas], seed = 1;
  for (unsigned index = 0; index < kArenas; ++index) {
    arenas[index] = (unsigned*)map(MIB);
    for (unsigned word = 0; word < kWords; ++word) arenas[index][word] = index * kWords + word;
  }
  for (int touch = 0; touch < 3000; ++touch) {
    const unsigned index = rand_r(&seed) % kArenas, word = rand_r(&seed) % kWords;
    CHECK(arenas[index][word] == index * kWords + word);
  }
  for (unsigned index = 0; index < kArenas; index += 2) {
    CHECK(munmap(arenas[index], MIB) == 0 && crashes((char*)arenas[index]));
    CHECK(arenas[index + 1][9] == (index + 1) * kWords + 9 && crashes((char*)arenas[index]));
  }
}

// Takes a library that has map_own().
SCENE(maps_in_a_library) {
  char* (*map_own)(size_t) = dlsym(dlopen(arguments[0], RTLD_NOW), "map_own");
  char* start = fill(map_own(MIB), MIB);
  puts(press_out(start, MIB, 16) ? "paged" : "kept");
}
