// The program's signals end its waits, also when another thread is paging, or the engine's timer
// expires during that very wait. Each case repeats a wait for long enough that this happens often.
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <sys/uio.h>
#include <time.h>

#include "harness.h"

static atomic_int handled, waits_ended;
static atomic_bool is_over;
static int ends[2], max_waits = -1;
static sem_t never_posted;

static void count(int signal) { ++handled; }

static void count_and_feed(int signal) {
  ++handled;
  CHECK(write(ends[1], "x", 1) == 1);
}

static double seconds_on(clockid_t clock) {
  struct timespec now;
  clock_gettime(clock, &now);
  return now.tv_sec + now.tv_nsec / 1e9;
}

// Returns the processor time at which the case ends. The first block starts the thread's timer.
static double start(void (*handler)(int), int flags) {
  memset(block(8 * MIB), 1, 8 * MIB);
  CHECK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = handler, .sa_flags = flags}, NULL) ==
        0);
  return seconds_on(CLOCK_THREAD_CPUTIME_ID) + 0.6;
}

CASE(a_wait_with_a_mask_ends_with_its_handler) {
  const double end = start(count, 0);
  sigset_t outside, inside, now;
  sigemptyset(&outside), sigaddset(&outside, SIGUSR1);
  sigemptyset(&inside), sigaddset(&inside, SIGUSR2);
  sigprocmask(SIG_SETMASK, &outside, NULL);
  for (int round = 0; round % 64 != 0 || seconds_on(CLOCK_THREAD_CPUTIME_ID) < end; ++round) {
    raise(SIGUSR1);
    switch (round % 4) {
      case 0: FAILS(sigsuspend(&inside), EINTR); break;
      case 1: FAILS(ppoll(NULL, 0, NULL, &inside), EINTR); break;
      case 2: FAILS(pselect(0, NULL, NULL, NULL, NULL, &inside), EINTR); break;
      default: FAILS(syscall(SYS_rt_sigsuspend, &inside, 8), EINTR);
    }
    CHECK(handled == round + 1 && sigprocmask(SIG_BLOCK, NULL, &now) == 0);
    CHECK(sigismember(&now, SIGUSR1) && !sigismember(&now, SIGUSR2));
  }
}

// The engine's own waits are not the program's, though the call may be the same.
static bool waits_in(int file, long number) {
  char text[64] = "", *rest;
  if (pread(file, text, sizeof text - 1, 0) <= 0 || text[0] == 'r') return false;
  if (strtol(text, &rest, 0) != number) return false;
  return number != SYS_futex || strtoul(rest, NULL, 0) == (uintptr_t)&never_posted;
}

// Signals the process each time that the main thread sleeps in the call. It could take the signal
// itself, but the kernel prefers the main thread.
static void* interrupt_each_wait(void* number) {
  char path[64];
  snprintf(path, sizeof path, "/proc/self/task/%d/syscall", getpid());
  const int file = open(path, O_RDONLY);
  for (int ended = waits_ended; !is_over; ended = waits_ended) {
    if (!waits_in(file, (long)number)) {
      sched_yield();
      continue;
    }
    CHECK(kill(getpid(), SIGUSR1) == 0);
    const double deadline = seconds_on(CLOCK_MONOTONIC) + 30;
    for (; waits_ended == ended; sched_yield()) CHECK(seconds_on(CLOCK_MONOTONIC) < deadline);
  }
  return NULL;
}

static void repeat(void (*wait)(void), long number, void (*handler)(int), int flags) {
  const double end = start(handler, flags);
  CHECK(pipe(ends) == 0 && sem_init(&never_posted, 0, 0) == 0);
  const pthread_t sender = spawn(interrupt_each_wait, (void*)number);
  while (!is_over) {
    wait();
    is_over = seconds_on(CLOCK_THREAD_CPUTIME_ID) > end || waits_ended == max_waits;
    ++waits_ended;
  }
  join(sender);
}

// The kernel takes a while over so many parts.
static long read_slowly(void) {
  static char byte;
  static struct iovec parts[1024] = {{&byte, 1}};
  return readv(ends[0], parts, COUNT(parts));
}

static void read_in_vain(void) { FAILS(read_slowly(), EINTR); }
static void read_a_byte(void) { CHECK(read_slowly() == 1); }
static void wait_in_vain(void) { FAILS(sem_wait(&never_posted), EINTR); }

CASE(a_read_is_interrupted) { repeat(read_in_vain, SYS_readv, count, 0); }
CASE(a_read_is_restarted) { repeat(read_a_byte, SYS_readv, count_and_feed, SA_RESTART); }
CASE(a_semaphore_is_interrupted) { repeat(wait_in_vain, SYS_futex, count, 0); }

static void* page_for_ever(void* data) {
  for (size_t at = 0; !is_over; at = (at + 1031 * 4 * KIB) % (96 * MIB))
    ++((volatile char*)data)[at];
  return NULL;
}

static void repeat_beside_paging(void (*wait)(void), long number, int flags) {
  max_waits = 60;
  const pthread_t pager = spawn(page_for_ever, memset(block(96 * MIB), 1, 96 * MIB));
  repeat(wait, number, count, flags);
  join(pager);
}

static void sleep_in_vain(void) { FAILS(ppoll(NULL, 0, NULL, NULL), EINTR); }

static void sleep_through_the_signal(void) {
  sigset_t mask;
  sigemptyset(&mask), sigaddset(&mask, SIGUSR1), sigprocmask(SIG_BLOCK, &mask, NULL);
  CHECK(ppoll(NULL, 0, &(struct timespec){0, 5000000}, NULL) == 0);
}

CASE(a_read_is_interrupted_while_another_thread_pages) {
  repeat_beside_paging(read_in_vain, SYS_readv, 0);
}
CASE(a_sleep_is_interrupted_while_another_thread_pages) {
  repeat_beside_paging(sleep_in_vain, SYS_ppoll, SA_RESTART);
}
CASE(a_main_thread_that_blocks_the_signal_sleeps_on) {
  repeat_beside_paging(sleep_through_the_signal, SYS_ppoll, SA_RESTART);
}

static void check_delivery(int signal, siginfo_t* info, void* context) {
  CHECK(info->si_code == SI_USER && info->si_pid == getpid());
  ++handled;
}

static void* send_one(void* unused) { return (void*)(long)kill(getpid(), SIGUSR1); }

// The main thread faults all the while, and so has the engine's mask in place of its own.
static void signal_a_paging_main_thread(int how) {
  sigaction(SIGUSR1, &(struct sigaction){.sa_sigaction = check_delivery, .sa_flags = SA_SIGINFO},
            NULL);
  volatile char* data = memset(block(96 * MIB), 1, 96 * MIB);
  const pthread_t pager = spawn(page_for_ever, (void*)data);
  sigset_t mask;
  sigemptyset(&mask), sigaddset(&mask, SIGUSR1), sigprocmask(how, &mask, NULL);
  alarm(120);
  for (size_t round = 0, at = 0; round < 60; ++round) {
    const pthread_t sender = spawn(send_one, NULL);
    while (handled == round) data[at = (at + 517 * 4 * KIB) % (96 * MIB)];
    CHECK(join(sender) == NULL && handled == round + 1);
  }
  is_over = true;
  join(pager);
}

CASE(a_paging_main_thread_gets_each_signal_as_it_was_sent) {
  signal_a_paging_main_thread(SIG_UNBLOCK);
}
CASE(a_paging_main_thread_that_blocks_a_signal_leaves_it_to_others) {
  signal_a_paging_main_thread(SIG_BLOCK);
}

static void* outlive_main_thread(void* main_thread) {
  join((pthread_t)main_thread);
  alarm(120);
  CHECK(send_one(NULL) == NULL);
  while (handled == 0) sched_yield();
  _exit(0);
}

CASE(a_signal_is_handled_after_the_main_thread_has_ended) {
  start(count, 0);
  spawn(outlive_main_thread, (void*)pthread_self());
  pthread_exit(NULL);
}
