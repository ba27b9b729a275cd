// A fault leaves no trace on its thread, and the program's signal stacks behave as the kernel's.
#include <aio.h>
#include <execinfo.h>
#include <fenv.h>
#include <sched.h>
#include <setjmp.h>
#include <threads.h>
#include <time.h>
#include <ucontext.h>

#include "harness.h"

enum { kSize = 256 * KIB, kStack = 64 * KIB, kAutoDisarm = (int)(1U << 31) };
static char* data;
static atomic_int done;
static char own_stack[kStack];
static int* volatile nowhere;

static bool lies_in(const void* address, const void* start, size_t size) {
  return (uintptr_t)address - (uintptr_t)start < size;
}

static __attribute__((noinline)) volatile char* below_the_stack(void) {
  return (char*)__builtin_frame_address(0) - 9 * KIB;
}

// Keeps bytes below the stack's red zone, as some hand-written kernels do, and touches `data`.
static void fault(void) {
  volatile char* kept = below_the_stack();
  for (size_t at = 0; at < 8 * KIB + 512; ++at) kept[at] = 77;
  const char first = *(volatile char*)data;
  for (size_t at = 0; at < 8 * KIB + 512; ++at) CHECK(kept[at] == 77);
  CHECK(first == pattern_at(0));
  ++done;
}

static void* fault_in_pthread(void* unused) { return fault(), NULL; }
static int fault_with_result(void* unused) { return fault(), 0; }
static void fault_in_callback(union sigval unused) { fault(); }

#define FAULTS(start)        \
  data = out_pattern(kSize); \
  done = 0;                  \
  CHECK(start);              \
  while (done == 0) usleep(1000)

CASE(threads_however_they_start) {
  FAULTS((fault(), true));
  FAULTS(join(spawn(fault_in_pthread, NULL)) == NULL);
  thrd_t thread;
  FAULTS(thrd_create(&thread, fault_with_result, NULL) == thrd_success);
  FAULTS(clone(fault_with_result, own_stack + kStack, CLONE_VM | SIGCHLD, NULL) > 0);
  CHECK(wait(NULL) > 0);

  struct sigevent event = {.sigev_notify = SIGEV_THREAD};
  event.sigev_notify_function = fault_in_callback;
  timer_t timer;
  CHECK(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
  FAULTS(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL) == 0);
  static char byte;
  static struct aiocb request = {.aio_buf = &byte, .aio_nbytes = 1};
  request.aio_fildes = pattern_file("data", 1);
  request.aio_sigevent = event;
  FAULTS(aio_read(&request) == 0);
}

static void* fork_and_fault(void* unused) {
  const pid_t child = fork();
  if (child == 0) fault(), join(spawn(fault_in_pthread, page_out(data, kSize))), _exit(0);
  CHECK(status_of(child) == 0);
  return NULL;
}

CASE(the_child_of_a_thread) {
  data = out_pattern(kSize);
  join(spawn(fork_and_fault, NULL));
}

static pthread_key_t key;

static void fault_in_every_round(void* value) {
  page_out(data, kSize), fault();
  pthread_setspecific(key, value);
}

static void* set_key(void* value) { return pthread_setspecific(key, value), NULL; }

CASE(a_threads_last_destructor) {
  data = out_pattern(kSize);
  CHECK(pthread_key_create(&key, fault_in_every_round) == 0);
  join(spawn(set_key, &key));
  CHECK(done == sysconf(_SC_THREAD_DESTRUCTOR_ITERATIONS));
}

static size_t status_kib(const char* field) {
  char text[4096] = "";
  const int file = open("/proc/self/status", O_RDONLY);
  CHECK(read(file, text, sizeof text - 1) > 0 && close(file) == 0);
  return atol(strstr(text, field) + strlen(field));
}

static void* end_thread(void* way) {
  if ((long)way == 1) pthread_exit(NULL);
  if ((long)way == 2) pthread_cancel(pthread_self()), pause();
  if ((long)way == 3) syscall(SYS_exit, 0);
  return NULL;
}

CASE(threads_however_they_end) {
  data = out_pattern(kSize);
  for (long way = 0; way < 4; ++way) join(spawn(end_thread, (void*)way));
  const size_t before = status_kib("VmSize:");
  for (long count = 0; count < 8000; ++count) join(spawn(end_thread, (void*)(count % 4)));
  // A stack lost in any one of these ways would add 500 MiB. An arena of libc's is 64 MiB.
  CHECK(status_kib("VmSize:") < before + 256 * KIB);
  join(spawn(fault_in_pthread, page_out(data, kSize)));
}

static stack_t current_stack(void) {
  stack_t found, raw;
  CHECK(sigaltstack(NULL, &found) == 0 && syscall(SYS_sigaltstack, NULL, &raw) == 0);
  CHECK(raw.ss_sp == found.ss_sp && raw.ss_size == found.ss_size && raw.ss_flags == found.ss_flags);
  return found;
}

static void use_own_stack(int flags) {
  CHECK(sigaltstack(&(stack_t){own_stack, flags, kStack}, NULL) == 0);
}

static void* set_query_and_remove(void* unused) {
  CHECK(current_stack().ss_flags == SS_DISABLE && current_stack().ss_size == 0);
  FAILS(sigaltstack(&(stack_t){own_stack, 0, 1024}, NULL), ENOMEM);
  FAILS(sigaltstack(&(stack_t){own_stack, 64, kStack}, NULL), EINVAL);
  use_own_stack(0);
  CHECK(current_stack().ss_sp == own_stack && current_stack().ss_size == kStack);
  page_out(data, kSize), fault();
  CHECK(is_all(own_stack, kStack, 0));
  stack_t old;
  CHECK(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, &old) == 0 && old.ss_sp == own_stack);
  CHECK(current_stack().ss_flags == SS_DISABLE);
  page_out(data, kSize), fault();
  use_own_stack(0);  // the next thread must not find it
  return NULL;
}

CASE(a_program_sets_queries_and_removes_its_stack) {
  data = out_pattern(kSize);
  set_query_and_remove(NULL);
  for (int count = 0; count < 6; ++count) join(spawn(set_query_and_remove, NULL));
}

CASE(a_stack_too_small_for_any_frame) {
  data = out_pattern(kSize);
  size_t size = 2 * KIB;
  while (sigaltstack(&(stack_t){own_stack, 0, size}, NULL) != 0) size += KIB;
  fault();
  CHECK(is_all(own_stack, kStack, 0));
}

static void* volatile handler_frame;
static stack_t in_handler, in_context;

static void look_around(int signal, siginfo_t* info, void* context) {
  page_out(data, kSize), fault();
  CHECK(info->si_signo == signal && info->si_pid == getpid());
  handler_frame = __builtin_frame_address(0);
  in_handler = current_stack();
  in_context = ((ucontext_t*)context)->uc_stack;
  if (in_handler.ss_flags == SS_ONSTACK) FAILS(sigaltstack(&in_context, NULL), EPERM);
}

static void handle(int signal, void (*handler)(int, siginfo_t*, void*), int flags) {
  const struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
  CHECK(sigaction(signal, &action, NULL) == 0);
}

static bool ran_on_threads_stack(void) {
  return lies_in(handler_frame, (char*)__builtin_frame_address(0) - kStack, kStack);
}

CASE(handlers_run_on_the_stack_that_they_chose) {
  data = out_pattern(kSize);
  const int signals[] = {SIGUSR1, SIGSEGV};
  for (size_t index = 0; index < COUNT(signals); ++index) {
    const int signal = signals[index];
    CHECK(sigaltstack(&(stack_t){.ss_flags = SS_DISABLE}, NULL) == 0);
    handle(signal, look_around, SA_ONSTACK), raise(signal);
    CHECK(ran_on_threads_stack() && in_handler.ss_flags == SS_DISABLE && in_context.ss_size == 0);

    use_own_stack(0), raise(signal);
    CHECK(lies_in(handler_frame, own_stack, kStack) && in_handler.ss_flags == SS_ONSTACK);
    CHECK(in_context.ss_sp == own_stack && current_stack().ss_flags == 0);

    use_own_stack(kAutoDisarm), raise(signal);
    CHECK(lies_in(handler_frame, own_stack, kStack) && in_handler.ss_size == 0);
    CHECK(current_stack().ss_sp == own_stack && current_stack().ss_flags == kAutoDisarm);

    use_own_stack(0), handle(signal, look_around, 0), raise(signal);
    CHECK(ran_on_threads_stack() && in_handler.ss_flags == 0);
  }
}

static void raise_another(int signal, siginfo_t* info, void* context) {
  raise(SIGUSR2);
  CHECK(lies_in(handler_frame, own_stack, (char*)__builtin_frame_address(0) - own_stack));
  CHECK(info->si_signo == SIGUSR1);
}

CASE(handlers_nest_on_the_programs_stack) {
  data = out_pattern(kSize);
  use_own_stack(0);
  handle(SIGUSR1, raise_another, SA_ONSTACK);
  handle(SIGUSR2, look_around, SA_ONSTACK), raise(SIGUSR1);
  handle(SIGUSR2, look_around, 0), raise(SIGUSR1);
  CHECK(done == 2);
}

static void use_much_stack(int signal, siginfo_t* info, void* context) {
  char large[2 * MIB];
  fill(large, sizeof large), fault();
  CHECK(has_pattern(large, sizeof large, 0));
}

// CPython sets SA_ONSTACK on every handler, with or without a stack.
CASE(a_handler_without_a_signal_stack_has_the_whole_of_the_threads) {
  FAULTS((handle(SIGUSR1, use_much_stack, SA_ONSTACK), raise(SIGUSR1) == 0));
}

static sigjmp_buf escape;

static void escape_overflow(int signal, siginfo_t* info, void* context) {
  CHECK(lies_in(__builtin_frame_address(0), own_stack, kStack));
  fault();
  siglongjmp(escape, 1);
}

static int recurse(volatile char* above) {
  volatile char frame[1024] = {*above};
  return nowhere == NULL ? recurse(frame) + frame[0] : 0;
}

static void* overflow_twice(void* unused) {
  use_own_stack(0);
  for (int count = 0; count < 2; ++count) {
    page_out(data, kSize);
    if (sigsetjmp(escape, 1) == 0) recurse(&(char){0});
  }
  return NULL;
}

// As Rust and faulthandler do.
CASE(a_handler_catches_a_stack_overflow) {
  data = out_pattern(kSize);
  handle(SIGSEGV, escape_overflow, SA_ONSTACK);
  join(spawn(overflow_twice, NULL));
  CHECK(done == 2);
}

static void* return_address;

static void find_the_caller(int signal, siginfo_t* info, void* context) {
  void* frames[32];
  fault();
  for (int count = backtrace(frames, COUNT(frames)); count-- > 0;) {
    if (frames[count] == return_address) return;
  }
  CHECK(!"the backtrace ends at the signal");
}

CASE(a_backtrace_leads_out_of_a_handler) {
  return_address = __builtin_return_address(0);
  use_own_stack(0);
  FAULTS((handle(SIGUSR1, find_the_caller, SA_ONSTACK), raise(SIGUSR1) == 0));
}

static ucontext_t scheduler, task;

static void yield(int signal, siginfo_t* info, void* context) { swapcontext(&task, &scheduler); }
static void run_task(void) { raise(SIGUSR1), ++done; }

// The handler's frame must last while other code runs and faults.
CASE(a_handler_switches_to_another_context) {
  data = out_pattern(kSize);
  handle(SIGUSR1, yield, SA_ONSTACK);
  getcontext(&task);
  task.uc_stack = (stack_t){.ss_sp = own_stack, .ss_size = kStack};
  task.uc_link = &scheduler;
  makecontext(&task, run_task, 0);
  swapcontext(&scheduler, &task);
  fault();
  swapcontext(&scheduler, &task);
  CHECK(done == 2);
}

static void change_rounding(int signal, siginfo_t* info, void* context) { fesetround(FE_DOWNWARD); }

static void* fault_with_cancellation_pending(void* unused) {
  pthread_cancel(pthread_self());
  fault();
  pthread_testcancel();
  return NULL;
}

CASE(a_fault_changes_nothing_of_the_thread) {
  data = out_pattern(kSize);
  sigset_t mask, now;
  sigemptyset(&mask), sigaddset(&mask, SIGUSR2), sigprocmask(SIG_SETMASK, &mask, NULL);
  raise(SIGUSR2);
  handle(SIGUSR1, change_rounding, SA_ONSTACK);
  fesetround(FE_UPWARD), feclearexcept(FE_ALL_EXCEPT), feraiseexcept(FE_DIVBYZERO);
  errno = EDOM;
  fault();
  CHECK(errno == EDOM);
  raise(SIGUSR1);
  CHECK(fegetround() == FE_UPWARD && fetestexcept(FE_ALL_EXCEPT) == FE_DIVBYZERO);
  CHECK(sigprocmask(SIG_BLOCK, NULL, &now) == 0 && memcmp(&now, &mask, 8) == 0);
  CHECK(sigpending(&now) == 0 && memcmp(&now, &mask, 8) == 0);
  FAULTS(join(spawn(fault_with_cancellation_pending, NULL)) == PTHREAD_CANCELED);
}

static void* fault_until_cancelled(void* unused) {
  pthread_setcanceltype(PTHREAD_CANCEL_ASYNCHRONOUS, NULL);
  for (size_t step = 0;; done = ++step) ((volatile char*)data)[step * 64 * KIB % (8 * MIB)] = 1;
  return NULL;
}

CASE(a_thread_is_cancelled_while_it_faults) {
  data = out_zeros(8 * MIB);
  for (int count = 0; count < 8; ++count) {
    done = 0;
    const pthread_t thread = spawn(fault_until_cancelled, NULL);
    while (done <= count) sched_yield();
    CHECK(pthread_cancel(thread) == 0 && join(thread) == PTHREAD_CANCELED);
  }
  CHECK(has_pattern(out_pattern(kSize), kSize, 0));
}

#ifdef __x86_64__
static void ask_kernel(const stack_t* stack, stack_t* old) {
  long result = SYS_sigaltstack;
  __asm__ volatile("syscall" : "+a"(result) : "D"(stack), "S"(old) : "rcx", "r11", "memory");
  CHECK(result == 0);
}

// Go's runtime asks the kernel directly, adopts the stack that it finds or else sets its own, and
// aborts if a handler runs anywhere else.
static void* behave_like_go(void* sets_its_own) {
  stack_t stack;
  ask_kernel(NULL, &stack);
  if (sets_its_own != NULL || stack.ss_flags == SS_DISABLE) {
    stack = (stack_t){own_stack, 0, kStack};
    ask_kernel(&stack, NULL);
  }
  raise(SIGURG);
  CHECK(lies_in(handler_frame, stack.ss_sp, stack.ss_size));
  page_out(data, kSize), fault();
  return NULL;
}

static void note_frame(int signal, siginfo_t* info, void* context) {
  handler_frame = __builtin_frame_address(0);
}
#endif

CASE(a_runtime_that_asks_the_kernel_directly) {
  data = out_pattern(kSize);
#ifdef __x86_64__
  struct sigaction action = {.sa_sigaction = note_frame};
  action.sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART;
  sigfillset(&action.sa_mask);
  CHECK(sigaction(SIGURG, &action, NULL) == 0);
  join(spawn(behave_like_go, NULL));
  join(spawn(behave_like_go, &action));
#endif
}
