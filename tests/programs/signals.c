// Paging under the program's masks and handlers, and real crashes.
#include <poll.h>
#include <setjmp.h>
#include <sys/auxv.h>
#include <sys/time.h>
#include <time.h>

#include "harness.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

enum { kSize = 256 * KIB };
static char* data;
static atomic_int handled;
static int* volatile nowhere;

int __sigaction(int, const struct sigaction*, struct sigaction*);

static void touch(int signal) {
  CHECK(has_pattern(data, kSize, 0));
  ++handled;
}

static void* touch_from_thread(void* unused) { return touch(0), NULL; }

static void must_not_run(int signal) { CHECK(!"the program's handler saw a paging fault"); }

CASE(masks) {
  sigset_t all, before, now;
  sigfillset(&all);
  data = out_pattern(kSize);
  CHECK(pthread_sigmask(SIG_BLOCK, &all, &before) == 0);
  touch(0);
  CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0 && sigismember(&now, SIGSEGV));
  page_out(data, kSize);
  join(spawn(touch_from_thread, NULL));
  CHECK(syscall(SYS_rt_sigprocmask, SIG_SETMASK, &all, NULL, 8) == 0);
  page_out(data, kSize);
  touch(0);
  CHECK(sigprocmask(SIG_SETMASK, &before, NULL) == 0);
  CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0 && !sigismember(&now, SIGSEGV));
}

CASE(handlers_that_block_everything) {
  struct sigaction action = {.sa_handler = touch};
  sigfillset(&action.sa_mask);
  sigaction(SIGUSR1, &action, NULL);
  sigset_t others = action.sa_mask;
  sigdelset(&others, SIGUSR1);
  sigprocmask(SIG_BLOCK, &action.sa_mask, NULL);
#define INTERRUPTED(call)    \
  data = out_pattern(kSize); \
  raise(SIGUSR1);            \
  FAILS(call, EINTR)
  INTERRUPTED(sigsuspend(&others));
  INTERRUPTED(ppoll(NULL, 0, NULL, &others));
  INTERRUPTED(pselect(0, NULL, NULL, NULL, NULL, &others));
  INTERRUPTED(syscall(SYS_rt_sigsuspend, &others, 8));
  CHECK(handled == 4);
}

struct kernel_action {
  void (*handler)(int);
  unsigned long flags;
  void (*restorer)(void);
  uint64_t mask;
};

CASE(every_way_to_set_a_handler) {
  const struct sigaction action = {.sa_handler = must_not_run};
  struct sigaction found;
#define INSTALLS(call, expected)                    \
  signal(SIGSEGV, SIG_DFL);                         \
  call;                                             \
  CHECK(has_pattern(out_pattern(kSize), kSize, 0)); \
  CHECK(sigaction(SIGSEGV, NULL, &found) == 0 && found.sa_handler == expected)
  INSTALLS(sigaction(SIGSEGV, &action, NULL), must_not_run);
  INSTALLS(__sigaction(SIGSEGV, &action, NULL), must_not_run);
  INSTALLS(signal(SIGSEGV, must_not_run), must_not_run);
  INSTALLS(ssignal(SIGSEGV, must_not_run), must_not_run);
  INSTALLS(sysv_signal(SIGSEGV, must_not_run), must_not_run);
  INSTALLS(sigset(SIGSEGV, must_not_run), must_not_run);
  INSTALLS(sigset(SIGSEGV, SIG_HOLD), SIG_DFL);
  INSTALLS(sigignore(SIGSEGV), SIG_IGN);
  struct kernel_action raw = {.handler = must_not_run}, old;
  INSTALLS(CHECK(syscall(SYS_rt_sigaction, SIGSEGV, &raw, &old, 8) == 0), must_not_run);
  CHECK(old.handler == SIG_DFL);

  sigaction(SIGUSR1, &(struct sigaction){.sa_handler = touch}, NULL);
  CHECK(syscall(SYS_rt_sigaction, SIGUSR1, NULL, &raw, 8) == 0);
  raw.mask = UINT64_MAX;
  CHECK(syscall(SYS_rt_sigaction, SIGUSR1, &raw, NULL, 8) == 0);
  data = out_pattern(kSize);
  CHECK(raise(SIGUSR1) == 0 && handled == 1);
}

static sigjmp_buf escape;

static void recover(int signal, siginfo_t* info, void* context) {
  CHECK(info->si_addr == NULL);
  touch(signal);
  siglongjmp(escape, 1);
}

CASE(a_handler_recovers_from_real_faults) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = recover, .sa_flags = SA_SIGINFO}, NULL);
  for (int count = 0; count < 3; ++count) {
    data = out_pattern(kSize);
    if (sigsetjmp(escape, 1) == 0) *nowhere = 1;
  }
  CHECK(handled == 3);
}

static void lift_guard(int signal, siginfo_t* info, void* context) {
  CHECK(info->si_addr == data + 5 && mprotect(data, base_page(), PROT_READ | PROT_WRITE) == 0);
  ++handled;
}

CASE(a_handler_sees_the_programs_own_guard_pages) {
  sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = lift_guard, .sa_flags = SA_SIGINFO}, NULL);
  data = out_pattern(kSize);
  for (int count = 1; count <= 3; ++count) {
    CHECK(mprotect(data, base_page(), PROT_READ) == 0);
    ((volatile char*)data)[5] = pattern_at(5);
    CHECK(handled == count && has_pattern(data, kSize, 0));
  }
}

static void tick(int signal) { ++((volatile long*)data)[handled++ % 400 * 2048]; }

CASE(a_timer_interrupts_paging) {
  const size_t size = 400 * 2048 * sizeof(long);
  data = out_zeros(size);
  signal(SIGALRM, tick);
  setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, NULL);
  const int file = pattern_file("data", kSize);
  while (handled < 100) {
    char* to = out_zeros(kSize);
    CHECK(pread(file, to, kSize, 0) == kSize && has_pattern(to, kSize, 0));
    free(to);
  }
  signal(SIGALRM, SIG_IGN);
  long ticks = 0;
  for (size_t index = 0; index < 400; ++index) ticks += ((long*)data)[index * 2048];
  CHECK(ticks == handled);
}

static void on_timer(union sigval value) { touch(0), handled += value.sival_int; }
static void on_other_timer(union sigval value) { touch(0), handled += 2 * value.sival_int; }

// libc runs these callbacks with every signal blocked.
CASE(timer_callbacks) {
  void (*callbacks[])(union sigval) = {on_timer, on_other_timer};
  for (int index = 0; index < 2; ++index) {
    data = out_pattern(kSize);
    handled = 0;
    struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_value.sival_int = 10};
    event.sigev_notify_function = callbacks[index];
    timer_t timer;
    CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
    CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL) == 0);
    while (handled <= 1) usleep(1000);
    CHECK(handled == 1 + 10 * (index + 1));
  }
}

// As Rust's threads have it: the least that libc allows, with a guard page below.
CASE(paging_fits_a_small_signal_stack) {
  const size_t size =
      getauxval(AT_MINSIGSTKSZ) > 6 * KIB ? getauxval(AT_MINSIGSTKSZ) + 2 * KIB : 8 * KIB;
  char* guard = mmap(NULL, base_page() + size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mprotect(guard + base_page(), size, PROT_READ | PROT_WRITE) == 0);
  CHECK(sigaltstack(&(stack_t){.ss_sp = guard + base_page(), .ss_size = size}, NULL) == 0);
  CHECK(has_pattern(out_pattern(8 * MIB), 8 * MIB, 0));
}

static void page_a_little(void) { CHECK(has_pattern(out_pattern(kSize), kSize, 0)); }
static void announce(int signal) { CHECK(write(1, "handler\n", 8) == 8); }
static void announce_and_crash(int signal) { announce(signal), *nowhere = 1; }
static void announce_and_raise(int number) {
  announce(number), signal(number, SIG_DFL), raise(number);
}

static int recurse(volatile char* above) {
  volatile char frame[1024] = {*above};
  return nowhere == NULL ? recurse(frame) + frame[0] : 0;
}

SCENE(null_pointer) { page_a_little(), *nowhere = 1; }
SCENE(wild_pointer) { page_a_little(), ((volatile char*)block(MIB))[1024 * MIB] = 1; }
SCENE(stack_overflow) { page_a_little(), recurse(&(char){0}); }
SCENE(jump_into_data) { ((void (*)(void))out_zeros(kSize))(); }
SCENE(aborts) { page_a_little(), abort(); }
SCENE(sent_signal) { page_a_little(), kill(getpid(), SIGSEGV); }
SCENE(ignored_crash) { signal(SIGSEGV, SIG_IGN), null_pointer(); }
SCENE(one_shot_handler) { sysv_signal(SIGSEGV, announce), null_pointer(); }
SCENE(handler_raises_again) { signal(SIGSEGV, announce_and_raise), null_pointer(); }
SCENE(handler_crashes) { signal(SIGSEGV, announce_and_crash), null_pointer(); }
