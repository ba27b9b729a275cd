// The program's handlers, where they interrupt the allocator, and their settings as read back.
#include <sched.h>
#include <sys/time.h>

#include "harness.h"

enum { kSize = 256 * KIB };
static char* data;
static atomic_int forks, handled;
static atomic_bool ending;

static void fork_and_wait(int signal) {
  const int saved = errno;
  const pid_t child = fork();
  if (child == 0) _exit(data[0] == pattern_at(0) ? 0 : 1);
  CHECK(status_of(child) == 0);
  ++forks;
  errno = saved;
}

// Each size takes another lock: an arena's, or the pool's.
static void allocate_and_free(void) {
  const size_t sizes[] = {1500, 100000, 1600, 3 * MIB};
  for (size_t index = 0; index < COUNT(sizes); ++index) {
    free(realloc(malloc(sizes[index]), sizes[index] + 100));
  }
}

static void tick_every(int microseconds) {
  const struct timeval period = {0, microseconds};
  CHECK(setitimer(ITIMER_VIRTUAL, &(struct itimerval){period, period}, NULL) == 0);
}

// The program has one thread, so stock fork() takes no lock of libc's.
SCENE(a_handler_forks_in_malloc) {
  data = fill(block(8 * MIB), 8 * MIB);
  signal(SIGVTALRM, fork_and_wait);
  tick_every(1000);
  while (forks < 100) allocate_and_free();
  tick_every(0);
}

static void* allocate_until_the_end(void* unused) {
  while (!ending) allocate_and_free();
  return NULL;
}

// After a fork the page is read-only, so this faults.
static void write_a_block(int signal) { ++((volatile long*)data)[0], ++handled; }

SCENE(a_handler_faults_in_malloc_while_another_thread_forks) {
  data = memset(block(kSize), 0, kSize);
  signal(SIGUSR1, write_a_block);
  const pthread_t thread = spawn(allocate_until_the_end, NULL);
  for (int count = 0; count < 300; ++count) {
    CHECK(pthread_kill(thread, SIGUSR1) == 0);
    const pid_t child = fork();
    if (child == 0) _exit(0);
    CHECK(status_of(child) == 0);
    while (handled <= count) usleep(100);
  }
  ending = true;
  join(thread);
  CHECK(((long*)data)[0] == 300);
}

static void count_in_order(int signal, siginfo_t* info, void* context) {
  sigset_t now;
  CHECK(info->si_code == SI_QUEUE && info->si_value.sival_int == handled);
  CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0);
  CHECK(sigismember(&now, signal) && sigismember(&now, SIGUSR2) && !sigismember(&now, SIGUSR1));
  CHECK(!sigismember(&((ucontext_t*)context)->uc_sigmask, SIGUSR2));
  ++handled;
}

SCENE(signals_in_malloc_keep_their_order_and_masks) {
  struct sigaction action = {.sa_sigaction = count_in_order, .sa_flags = SA_SIGINFO};
  sigaddset(&action.sa_mask, SIGUSR2);
  CHECK(sigaction(SIGRTMIN, &action, NULL) == 0);
  const pthread_t thread = spawn(allocate_until_the_end, NULL);
  for (int count = 0; count < 600; ++count) {
    CHECK(pthread_sigqueue(thread, SIGRTMIN, (union sigval){.sival_int = count}) == 0);
    while (count % 3 == 2 && handled <= count) usleep(100);
  }
  ending = true;
  join(thread);
}

static void touch(int signal) {
  CHECK(has_pattern(data, kSize, 0));
  ++handled;
}

CASE(an_action_reads_back_as_it_was_set) {
  data = out_pattern(kSize);
  struct sigaction action = {.sa_handler = touch, .sa_flags = SA_RESETHAND | SA_NODEFER}, found;
  sigaddset(&action.sa_mask, SIGUSR2);
  CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && sigaction(SIGUSR1, NULL, &found) == 0);
  const int flags = SA_RESETHAND | SA_NODEFER | SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  CHECK(found.sa_handler == touch && (found.sa_flags & flags) == action.sa_flags);
  CHECK(memcmp(&found.sa_mask, &action.sa_mask, 8) == 0);
  CHECK(raise(SIGUSR1) == 0 && handled == 1 && signal(SIGUSR1, touch) == SIG_DFL);
  CHECK(signal(SIGUSR1, SIG_IGN) == touch && raise(SIGUSR1) == 0 && handled == 1);
  FAILS(sigaction(SIGKILL, &action, NULL), EINVAL);
  FAILS(sigaction(65, &action, NULL), EINVAL);
}

static void check_mask_of_wait(int signal) {
  sigset_t now;
  CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0);
  CHECK(sigismember(&now, SIGHUP) && !sigismember(&now, SIGUSR2));
  touch(signal);
}

CASE(a_handler_starts_from_the_mask_of_the_wait_that_it_ends) {
  data = out_pattern(kSize);
  sigset_t usual, waiting;
  sigemptyset(&usual), sigaddset(&usual, SIGUSR1), sigaddset(&usual, SIGUSR2);
  sigemptyset(&waiting), sigaddset(&waiting, SIGHUP);
  signal(SIGUSR1, check_mask_of_wait);
  CHECK(sigprocmask(SIG_SETMASK, &usual, NULL) == 0 && raise(SIGUSR1) == 0);
  FAILS(sigsuspend(&waiting), EINTR);
  CHECK(sigprocmask(SIG_BLOCK, NULL, &waiting) == 0 && memcmp(&waiting, &usual, 8) == 0);
  CHECK(handled == 1);
}

static int write_data(void* unused) { return memset(data, 0, kSize), 0; }

// The first two children may use paged memory. The last skips the fork handlers, and may not.
SCENE(children_of_each_kind) {
  static char stack[64 * KIB];
  data = out_pattern(kSize);
  const pid_t child = fork();
  if (child == 0) touch(0), _exit(0);
  CHECK(status_of(child) == 0);
  page_out(data, kSize);
  const int shares = CLONE_VM | CLONE_VFORK | SIGCHLD;
  CHECK(status_of(clone(write_data, stack + sizeof stack, shares, NULL)) == 0);
  CHECK(is_all(data, kSize, 0) && write(1, "both ran\n", 9) == 9);
  page_out(data, kSize);
  status_of(clone(write_data, stack + sizeof stack, SIGCHLD, NULL));
}
