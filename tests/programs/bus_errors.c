// SIGBUS belongs to the pager, and yet the program gets its own as on the stock system.
#include <setjmp.h>

#include "harness.h"

static sigjmp_buf escape;
static volatile int signals_seen;
static siginfo_t last;

static void count_signal(int signal, siginfo_t* info, void* context) {
  ++signals_seen;
  last = *info;
}

static void recover(int signal, siginfo_t* info, void* context) {
  count_signal(signal, info, context);
  siglongjmp(escape, 1);
}

static void handle(void (*handler)(int, siginfo_t*, void*)) {
  const struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO};
  CHECK(sigaction(SIGBUS, &action, NULL) == 0);
}

static void mask_bus(int how) {
  sigset_t bus;
  sigemptyset(&bus);
  sigaddset(&bus, SIGBUS);
  CHECK(pthread_sigmask(how, &bus, NULL) == 0);
}

static void* seems_blocked(void* unused) {
  sigset_t now;
  CHECK(pthread_sigmask(SIG_BLOCK, NULL, &now) == 0);
  return sigismember(&now, SIGBUS) ? &last : NULL;
}

static bool is_really_blocked(void) {
  char text[4096] = "";
  const int file = open("/proc/thread-self/status", O_RDONLY);
  CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
  return (strtoull(strstr(text, "SigBlk:") + 7, NULL, 16) >> (SIGBUS - 1) & 1) != 0;
}

static volatile char* truncated_mapping(int sharing) {
  const int file = pattern_file("data", 8 * MIB);
  char* start = mmap(NULL, 8 * MIB, PROT_READ | PROT_WRITE, sharing, file, 0);
  CHECK(start != MAP_FAILED && ftruncate(file, MIB) == 0);
  out_pattern(64 * KIB);
  return start;
}

CASE(a_handler_recovers_from_a_truncated_file) {
  handle(recover);
  for (int round = 0; round < 4; ++round) {
    volatile char* start = truncated_mapping(round % 2 == 0 ? MAP_PRIVATE : MAP_SHARED);
    if (sigsetjmp(escape, 1) == 0) CHECK(start[5 * MIB] && false);
    CHECK(signals_seen == round + 1 && last.si_code == BUS_ADRERR);
    CHECK(last.si_addr == start + 5 * MIB && start[7] == (char)pattern_at(7));
  }
}

CASE(a_sent_signal_waits_while_it_is_blocked) {
  handle(count_signal);
  mask_bus(SIG_BLOCK);
  CHECK(is_really_blocked() == !is_paged());
  CHECK(has_pattern(out_pattern(64 * KIB), 64 * KIB, 0));
  CHECK(raise(SIGBUS) == 0 && signals_seen == 0);
  CHECK(join(spawn(seems_blocked, NULL)) != NULL);
  const pid_t child = fork();
  if (child == 0) {
    CHECK(seems_blocked(NULL));
    mask_bus(SIG_UNBLOCK);
    _exit(signals_seen);
  }
  CHECK(status_of(child) == 0);
  mask_bus(SIG_UNBLOCK);
  CHECK(signals_seen == 1 && last.si_code == SI_TKILL && !seems_blocked(NULL));
}

CASE(a_sent_signal_can_be_ignored) {
  CHECK(signal(SIGBUS, SIG_IGN) == SIG_DFL && kill(getpid(), SIGBUS) == 0);
  CHECK(has_pattern(out_pattern(64 * KIB), 64 * KIB, 0));
  CHECK(signal(SIGBUS, SIG_DFL) == SIG_IGN);
}

static void touch_again(int signal, siginfo_t* info, void* context) {
  CHECK(*(volatile char*)info->si_addr && false);
}

SCENE(truncated_file) { CHECK(truncated_mapping(MAP_PRIVATE)[5 * MIB] && false); }
SCENE(ignored_crash) { signal(SIGBUS, SIG_IGN), truncated_file(); }
SCENE(handler_crashes) { handle(touch_again), truncated_file(); }
SCENE(sent_signal) { out_pattern(64 * KIB), kill(getpid(), SIGBUS); }
