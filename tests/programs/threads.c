// Threads, and the things they wait on.
#include <linux/futex.h>
#include <semaphore.h>
#include <setjmp.h>
#include <ucontext.h>

#include "harness.h"

static atomic_int sleeper;

static void ignore(int signal) {}

// Pages out what it can under a sleeping thread, then makes the kernel restart its wait.
static void disturb(pthread_t thread, void* object) {
  await_call(&sleeper, SYS_futex);
  press_out(object, 64, 16);
  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore, .sa_flags = SA_RESTART}, NULL);
  CHECK(pthread_kill(thread, SIGUSR1) == 0);
  usleep(10000);
  await_call(&sleeper, SYS_futex);
  press_out(object, 64, 16);
  sleeper = 0;
}

#define SLEEPER(name, type, call) \
  static void* name(void* raw) {  \
    type* object = raw;           \
    sleeper = gettid();           \
    CHECK(call);                  \
    return NULL;                  \
  }
static pthread_mutex_t plain = PTHREAD_MUTEX_INITIALIZER;
SLEEPER(take_mutex, pthread_mutex_t, pthread_mutex_lock(object) == 0)
SLEEPER(take_rwlock, pthread_rwlock_t, pthread_rwlock_rdlock(object) == 0)
SLEEPER(take_semaphore, sem_t, sem_wait(object) == 0)
SLEEPER(await_barrier, pthread_barrier_t, pthread_barrier_wait(object) <= 0)
SLEEPER(await_condition, pthread_cond_t,
        pthread_mutex_lock(&plain) == 0 && pthread_cond_wait(object, &plain) == 0)
SLEEPER(await_word, int, syscall(SYS_futex, object, FUTEX_WAIT, 0, NULL) == 0)

#define WAKES(body, object, call)                 \
  do {                                            \
    const pthread_t thread = spawn(body, object); \
    disturb(thread, object);                      \
    CHECK(call);                                  \
    join(thread);                                 \
  } while (0)

CASE(locks_in_blocks) {
  pthread_mutex_t* mutex = OUT(pthread_mutex_t);
  CHECK(pthread_mutex_lock(mutex) == 0);
  WAKES(take_mutex, mutex, pthread_mutex_unlock(mutex) == 0);
  pthread_rwlock_t* rwlock = OUT(pthread_rwlock_t);
  CHECK(pthread_rwlock_wrlock(rwlock) == 0);
  WAKES(take_rwlock, rwlock, pthread_rwlock_unlock(rwlock) == 0);
  sem_t* semaphore = OUT(sem_t);
  CHECK(sem_init(semaphore, 1, 0) == 0);
  WAKES(take_semaphore, semaphore, sem_post(semaphore) == 0);
  pthread_barrier_t* barrier = OUT(pthread_barrier_t);
  CHECK(pthread_barrier_init(barrier, NULL, 2) == 0);
  WAKES(await_barrier, barrier, pthread_barrier_wait(barrier) <= 0);
  pthread_cond_t* condition = OUT(pthread_cond_t);
  WAKES(await_condition, condition, pthread_cond_signal(condition) == 0);
}

CASE(a_raw_futex_waits_without_its_page) {
  int* word = OUT(int);
  WAKES(await_word, word, syscall(SYS_futex, page_out(word, 4), FUTEX_WAKE, 1) == 1);
  FAILS(syscall(SYS_futex, OUT(int), FUTEX_WAIT_PRIVATE, 0, OUT_VALUE(struct timespec, 0, 1)),
        ETIMEDOUT);
  FAILS(syscall(SYS_futex, NULL, FUTEX_WAIT_PRIVATE, 0, OUT(struct timespec)), EFAULT);
}

static void* die_holding(void* mutex) {
  CHECK(pthread_mutex_lock(mutex) == 0);
  press_out(mutex, 64, 16);
  return NULL;
}

CASE(a_robust_mutex_outlives_its_owner) {
  pthread_mutex_t* mutex = OUT(pthread_mutex_t);
  pthread_mutexattr_t attributes;
  pthread_mutexattr_init(&attributes);
  pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
  CHECK(pthread_mutex_init(mutex, &attributes) == 0);
  join(spawn(die_holding, mutex));
  CHECK(pthread_mutex_trylock(mutex) == EOWNERDEAD);
}

static void use_the_stack(void) {
  char locals[64 * KIB];
  check_stays(fill(locals, sizeof locals), sizeof locals);
  CHECK(has_pattern(out_pattern(MIB), MIB, 0) && has_pattern(locals, sizeof locals, 0));
}
static void* use_the_threads_stack(void* unused) { return use_the_stack(), NULL; }
static void use_the_signal_stack(int signal) { use_the_stack(); }

CASE(stacks_in_blocks) {
  const size_t size = 256 * KIB;
  pthread_attr_t attributes;
  pthread_t thread;
  pthread_attr_init(&attributes);
  void* stack = out_zeros(size);
  CHECK(pthread_attr_setstack(&attributes, stack, size) == 0);
  CHECK(pthread_create(&thread, &attributes, use_the_threads_stack, NULL) == 0);
  join(thread);
  free(stack);

  ucontext_t ours, coroutine;
  getcontext(&coroutine);
  coroutine.uc_stack = (stack_t){.ss_sp = out_zeros(size), .ss_size = size};
  coroutine.uc_link = &ours;
  makecontext(&coroutine, use_the_stack, 0);
  CHECK(swapcontext(&ours, &coroutine) == 0);
  free(coroutine.uc_stack.ss_sp);

  CHECK(sigaltstack(&(stack_t){.ss_sp = out_zeros(size), .ss_size = size}, NULL) == 0);
  const struct sigaction action = {.sa_handler = use_the_signal_stack, .sa_flags = SA_ONSTACK};
  CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && raise(SIGUSR1) == 0);
}

static FILE* idle_stream;
static sigjmp_buf escape;

static void leave(int signal) { siglongjmp(escape, 1); }

static void* read_for_ever(void* to) {
  sleeper = gettid();
  if (sigsetjmp(escape, 1) == 0) CHECK(fread(to, 1, 32 * KIB, idle_stream) == SIZE_MAX);
  return NULL;
}

CASE(an_abandoned_call_lets_go) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  idle_stream = fdopen(ends[0], "r");
  char* to = out_zeros(32 * KIB);
  pthread_t thread = spawn(read_for_ever, to);
  await_call(&sleeper, SYS_read);
  CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
  CHECK(ftrylockfile(idle_stream) == 0);
  funlockfile(idle_stream);
  page_out(to, 32 * KIB);

  signal(SIGUSR1, leave);
  thread = spawn(read_for_ever, to);
  await_call(&sleeper, SYS_read);
  CHECK(pthread_kill(thread, SIGUSR1) == 0 && join(thread) == NULL);
  page_out(to, 32 * KIB);
}

static int channel[2];

static void* read_a_word(void* to) {
  sleeper = gettid();
  CHECK(read(channel[0], to, 4) == 4);
  return NULL;
}

CASE(a_blocked_read_survives_a_fork) {
  int done[2];
  CHECK(pipe(channel) == 0 && pipe(done) == 0);
  char* to = out_zeros(4);
  const pthread_t reader = spawn(read_a_word, to);
  await_call(&sleeper, SYS_read);
  const pid_t child = fork();
  if (child == 0) {
    CHECK(read(done[0], &(char){0}, 1) == 1 && is_all(page_out(to, 4), 4, 0));
    _exit(0);
  }
  CHECK(write(channel[1], "xxxx", 4) == 4);
  join(reader);
  CHECK(write(done[1], "", 1) == 1 && status_of(child) == 0 && is_all(page_out(to, 4), 4, 'x'));
}

// Every thread adds to counters on every page, and copies across page edges, in an order of its
// own.
enum { kThreads = 32, kEdges = 48 };
static int rounds;
static size_t stride;
static char* shared;

static void* count_and_copy(void* raw) {
  const size_t self = (size_t)raw;
  unsigned seed = self;
  for (int round = 0; round < rounds; ++round) {
    char* here = shared + (1 + rand_r(&seed) % kEdges) * stride;
    char* there = shared + (1 + rand_r(&seed) % kEdges) * stride;
    atomic_fetch_add((atomic_long*)(here + 1024), 1);
    ++((volatile long*)(there + 2048))[self];
    memmove(here - 512, there - 512, 1024);  // all these bytes are alike
  }
  return NULL;
}

SCENE(many_threads) {
  stride = atol(arguments[0]);
  rounds = atoi(arguments[1]);
  shared = memset(aligned_alloc(stride, (kEdges + 2) * stride), 0, (kEdges + 2) * stride);
  for (size_t edge = 1; edge <= kEdges; ++edge) memset(shared + edge * stride - 512, 7, 1024);
  pthread_t threads[kThreads];
  for (size_t index = 0; index < kThreads; ++index) {
    threads[index] = spawn(count_and_copy, (void*)index);
  }
  for (size_t index = 0; index < kThreads; ++index) join(threads[index]);
  long together = 0, apart = 0;
  for (size_t edge = 1; edge <= kEdges; ++edge) {
    const char* at = shared + edge * stride;
    CHECK(is_all(at - 512, 1024, 7));
    together += *(long*)(at + 1024);
    for (size_t index = 0; index < kThreads; ++index) apart += ((long*)(at + 2048))[index];
  }
  CHECK(together == kThreads * rounds && apart == kThreads * rounds);
}
