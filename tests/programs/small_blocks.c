// Small and medium blocks, which pass through slabs and the threads' caches.
#include <dlfcn.h>
#include <malloc.h>
#include <sys/time.h>

#include "harness.h"

// Half of these are below 400 bytes, and the largest are above what a cache takes.
static size_t any_size(unsigned* seed) { return rand_r(seed) % (1 << rand_r(seed) % 19); }

// The first blocks of a size come from the next allocator. This gets past them.
static void warm_up(size_t size) {
  for (int round = 0; round < 1000; ++round) free(malloc(size));
}

static void* any_block(size_t size, unsigned* seed) {
  const size_t alignment = (size_t)8 << rand_r(seed) % 12;
  void* start = NULL;
  switch (rand_r(seed) % 5) {
    case 0:
      start = calloc(size, 1);
      CHECK(is_all(start, size, 0));
      break;
    case 1:
      CHECK(posix_memalign(&start, alignment, size) == 0 && (uintptr_t)start % alignment == 0);
      break;
    default:
      start = malloc(size);
  }
  CHECK(start != NULL && (uintptr_t)start % 16 == 0 && malloc_usable_size(start) >= size);
  return start;
}

// A stamp fills all that a block may use, so that any overlap of two blocks shows.
static unsigned char stamp_of(const void* start) { return pattern_at((uintptr_t)start / 16); }
static void* stamp(void* start) { return memset(start, stamp_of(start), malloc_usable_size(start)); }
static void check_stamp(void* start) {
  CHECK(is_all(start, malloc_usable_size(start), stamp_of(start)));
}

static _Atomic(void*) shared[500];

// Frees, resizes and replaces blocks that any thread may have allocated.
static void churn(unsigned seed, int steps) {
  for (int step = 0; step < steps; ++step) {
    _Atomic(void*)* place = &shared[rand_r(&seed) % COUNT(shared)];
    void* start = atomic_exchange(place, NULL);
    const size_t size = any_size(&seed);
    check_stamp(start);
    if (start != NULL && step % 4 == 0) {
      const size_t old_size = malloc_usable_size(start);
      const unsigned char old_stamp = stamp_of(start);
      start = realloc(start, size + 1);
      CHECK(is_all(start, size < old_size ? size : old_size, old_stamp));
    } else {
      errno = EDOM;
      free(start);
      CHECK(errno == EDOM);
      start = any_block(size, &seed);
    }
    free(atomic_exchange(place, stamp(start)));
  }
}

static void* churn_a_while(void* seed) {
  churn((uintptr_t)seed, 1000);
  return NULL;
}

CASE(blocks_pass_between_threads_that_come_and_go) {
  for (uintptr_t round = 0; round < 3; ++round) {
    pthread_t threads[4];
    for (uintptr_t at = 0; at < COUNT(threads); ++at) {
      threads[at] = spawn(churn_a_while, (void*)(4 * round + at));
    }
    for (size_t at = 0; at < COUNT(threads); ++at) join(threads[at]);
    malloc_trim(0);
  }
}

CASE(every_small_size_has_room_and_a_place_of_its_own) {
  static void* blocks[4200];
  for (int round = 0; round < 3; ++round) {
    for (size_t size = 0; size < COUNT(blocks); ++size) {
      blocks[size] = stamp(malloc(size));
      CHECK(malloc_usable_size(blocks[size]) >= size);
      CHECK(malloc_usable_size(blocks[size]) <= size + size / 7 + 64);
    }
    for (size_t size = 0; size < COUNT(blocks); ++size) check_stamp(blocks[size]);
    for (size_t size = 0; size < COUNT(blocks); ++size) free(blocks[size]);
  }
}

CASE(an_impossible_size_is_refused_whatever_is_cached) {
  for (int round = 0; round < 2; ++round) {
    volatile size_t size = SIZE_MAX - 100 * round;
    warm_up(100 * KIB);
    CHECK(malloc(size) == NULL && errno == ENOMEM);
    CHECK(calloc(1, size) == NULL && aligned_alloc(16, size) == NULL);
    CHECK(realloc(malloc(16), size) == NULL);
  }
}

static atomic_bool is_done;

// Enough blocks of one size that the cache keeps running empty and full.
static void fill_and_drain(void) {
  void* blocks[600];
  for (size_t at = 0; at < COUNT(blocks); ++at) blocks[at] = stamp(malloc(200));
  for (size_t at = 0; at < COUNT(blocks); ++at) check_stamp(blocks[at]);
  for (size_t at = 0; at < COUNT(blocks); ++at) free(blocks[at]);
}

static void* fill_and_drain_until_done(void* unused) {
  while (!is_done) fill_and_drain();
  return unused;
}

CASE(a_child_can_allocate_whatever_other_threads_were_doing) {
  const pthread_t thread = spawn(fill_and_drain_until_done, NULL);
  for (int round = 0; round < 20; ++round) {
    const pid_t child = fork();
    fill_and_drain();
    if (child == 0) _exit(0);
    CHECK(status_of(child) == 0);
  }
  is_done = true;
  join(thread);
}

static void allocate_in_destructor(void* key) {
  fill_and_drain();
  pthread_setspecific(*(pthread_key_t*)key, key);
}

static void* set_key(void* key) {
  fill_and_drain();
  pthread_setspecific(*(pthread_key_t*)key, key);
  return NULL;
}

CASE(a_thread_allocates_in_its_last_destructor) {
  static pthread_key_t key;
  fill_and_drain();
  CHECK(pthread_key_create(&key, allocate_in_destructor) == 0);
  for (int round = 0; round < 20; ++round) join(spawn(set_key, &key));
}

static atomic_int signals_handled;

static void allocate_in_handler(int signal) {
  static void* kept;
  check_stamp(kept);
  free(kept);
  kept = stamp(malloc(200));
  if (++signals_handled % 200 != 0) return;
  const pid_t child = fork();
  if (child == 0) _exit(malloc(signal) == NULL);
  CHECK(status_of(child) == 0);
}

// glibc's own allocator does not allow this.
SCENE(a_handler_allocates_and_forks) {
  signal(SIGALRM, allocate_in_handler);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL);
  while (signals_handled < 1000) fill_and_drain();
}

static void* free_block(void* start) {
  free(start);
  return NULL;
}

SCENE(bad_free) {
  const size_t size = atol(arguments[0]);
  warm_up(size);
  char *neighbour = malloc(size), *start = malloc(size);
  if (strcmp(arguments[1], "inside") == 0) free(start + 16);
  free(start);
  free(neighbour);
  if (strcmp(arguments[1], "again") == 0) free(start);
  if (strcmp(arguments[1], "elsewhere") == 0) join(spawn(free_block, start));
  if (strcmp(arguments[1], "realloc") == 0) CHECK(realloc(start, size) != NULL);
}

static pthread_barrier_t all_have_freed;

static void* use_every_size_and_stay(void* unused) {
  static pthread_mutex_t one_at_a_time = PTHREAD_MUTEX_INITIALIZER;
  pthread_mutex_lock(&one_at_a_time);
  for (size_t size = 16; size <= 48 * KIB; size += size / 8) {
    void* blocks[12];
    for (size_t at = 0; at < COUNT(blocks); ++at) blocks[at] = memset(malloc(size), 1, size);
    for (size_t at = 0; at < COUNT(blocks); ++at) free(blocks[at]);
  }
  pthread_mutex_unlock(&one_at_a_time);
  pthread_barrier_wait(&all_have_freed);
  usleep(300 * 1000);  // for the launcher to measure
  return unused;
}

SCENE(hundreds_of_idle_threads) {
  pthread_t threads[300];
  pthread_barrier_init(&all_have_freed, NULL, COUNT(threads));
  for (size_t at = 0; at < COUNT(threads); ++at) threads[at] = spawn(use_every_size_and_stay, NULL);
  for (size_t at = 0; at < COUNT(threads); ++at) join(threads[at]);
}

// Each block leads to the one before it. `size` must leave room for that.
static void** make_chain(size_t size, size_t total) {
  void** last = NULL;
  for (size_t made = 0; made < total; made += size) {
    void** next = fill(malloc(size), size);
    *next = last;
    last = next;
  }
  return last;
}

static void check_and_free_chain(void** last, size_t size) {
  while (last != NULL) {
    void** before = *last;
    CHECK(has_pattern(last + 1, size - sizeof *last, sizeof *last));
    free(last);
    last = before;
  }
}

SCENE(more_than_the_budget) {
  const size_t sizes[] = {40, 700, 3000, 9000};
  void** chains[COUNT(sizes)];
  for (size_t at = 0; at < COUNT(sizes); ++at) chains[at] = make_chain(sizes[at], 32 * MIB);
  const pid_t child = fork();
  if (child == 0) {
    check_and_free_chain(chains[0], sizes[0]);
    _exit(0);
  }
  CHECK(status_of(child) == 0);
  for (size_t at = 0; at < COUNT(sizes); ++at) check_and_free_chain(chains[at], sizes[at]);
}

// A block that stays after each wave keeps glibc from giving any of the wave's memory back.
SCENE(waves_then_an_array) {
  for (size_t size = 24; size < 64 * KIB; size *= 5) {
    void** chain = make_chain(size, 48 * MIB);
    CHECK(malloc(size) != NULL);
    check_and_free_chain(chain, size);
  }
  CHECK(is_all(memset(malloc(48 * MIB), 1, 48 * MIB), 48 * MIB, 1));
}

SCENE(free_cold_blocks) {
  static void* blocks[20000];
  for (size_t at = 0; at < COUNT(blocks); ++at) {
    const size_t size = at % 4 == 0 ? 10000 : 600 + at % 3000;
    blocks[at] = fill(malloc(size), size);
  }
  for (size_t at = 0; at < COUNT(blocks); ++at) free(blocks[at]);
}

// libc's own blocks stay where a thread that blocks every signal can use them.
SCENE(only_the_programs_blocks_leave) {
  char* text = strdup("libc's");
  page_out(fill(malloc(24), 24), 24);
  page_out(fill(calloc(1, 900), 900), 900);
  page_out(fill(aligned_alloc(64, 128), 128), 128);
  page_out(fill(realloc(strdup("short"), 300), 300), 300);
  check_stays(text, 1);
}

// Loads the libraries in turn, so at one address, and says what becomes of a block of each.
SCENE(allocates_in_libraries) {
  for (char** path = arguments; *path != NULL; ++path) {
    void* library = dlopen(*path, RTLD_NOW);
    void* (*allocate_own)(size_t) = dlsym(library, "allocate_own");
    puts(press_out(fill(allocate_own(100), 100), 100, 16) ? "paged" : "kept");
    CHECK(dlclose(library) == 0);
  }
}

static void pile_up_blocks(void) { make_chain(1000, 24 * MIB); }

// Needs the allocator of mapping_library.c, which calls back while it serves a block of this size.
SCENE(paging_begins_during_a_request) {
  *(void (**)(void))dlsym(RTLD_DEFAULT, "while_allocating") = pile_up_blocks;
  free(malloc(12345));
  malloc_trim(0);
}

void __libc_free(void* start);
static pthread_barrier_t turn;

static void* free_past_the_hooks(void* unused) {
  warm_up(100);
  pthread_barrier_wait(&turn);
  pthread_barrier_wait(&turn);
  __libc_free(memset(malloc(100), 1, 100));
  return unused;
}

// Takes any library. One that is bound deeply calls glibc's free() on the program's blocks.
SCENE(deep_binding_stops_every_threads_cache) {
  pthread_barrier_init(&turn, NULL, 2);
  const pthread_t thread = spawn(free_past_the_hooks, NULL);
  pthread_barrier_wait(&turn);
  CHECK(dlopen(arguments[0], RTLD_NOW | RTLD_DEEPBIND) != NULL);
  pthread_barrier_wait(&turn);
  join(thread);
}
