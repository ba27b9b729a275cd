// System calls that pass every hook by, on memory that is out. Only the trap can see them.
#include <dirent.h>
#include <linux/filter.h>
#include <linux/futex.h>
#include <linux/seccomp.h>
#include <net/if.h>
#include <poll.h>
#include <sched.h>
#include <semaphore.h>
#include <setjmp.h>
#include <spawn.h>
#include <stddef.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <sys/uio.h>
#include <sys/un.h>
#include <sys/utsname.h>
#include <ucontext.h>

#include "harness.h"

extern const char after_call[];

// Returns as the kernel does.
__attribute__((noinline, noclone)) static long make_call(long number, const long* words) {
  register long r10 __asm__("r10") = words[3], r8 __asm__("r8") = words[4],
                    r9 __asm__("r9") = words[5];
  __asm__ volatile("syscall\n after_call:"
                   : "+a"(number)
                   : "D"(words[0]), "S"(words[1]), "d"(words[2]), "r"(r10), "r"(r8), "r"(r9)
                   : "rcx", "r11", "memory");
  return number;
}
#define WORDS(a, b, c, d, e, f, ...) \
  (long[]) { (long)(a), (long)(b), (long)(c), (long)(d), (long)(e), (long)(f) }
#define RAW(name, ...) make_call(SYS_##name, WORDS(__VA_ARGS__, 0, 0, 0, 0, 0, 0))

// Each object has pages of its own, and lies across two of them. All leave before each COLD call.
enum { kSlot = 32 << 10, kSlots = 32 };
static char* slots;
static size_t slots_used;

static void* put(const void* value, size_t size) {
  if (slots == NULL) slots = memset(block(kSlots * kSlot), 0, kSlots * kSlot);
  char* start = slots + slots_used++ % kSlots * kSlot + kSlot / 2 - 8;
  return value != NULL ? memcpy(start, value, size) : memset(start, 0, size);
}
static char* text(const char* value) { return put(value, strlen(value) + 1); }
#define NEW(type) ((type*)put(NULL, sizeof(type)))
#define VALUE(type, ...) ((type*)put(&(type){__VA_ARGS__}, sizeof(type)))
#define PATTERN(size) fill(put(NULL, size), size)

static void cool(void) { page_out(slots, kSlots * kSlot); }
static long make_cold_call(long number, const long* words) {
  cool();
  return make_call(number, words);
}
#define COLD(name, ...) make_cold_call(SYS_##name, WORDS(__VA_ARGS__, 0, 0, 0, 0, 0, 0))

// Pages that a fork shares would not leave, so both sides go on with new ones.
static pid_t fork_apart(void) {
  slots = NULL;
  return fork();
}

CASE(paths_and_files) {
  CHECK(COLD(mkdir, text("folder"), 0700) == 0 && COLD(chdir, text("folder")) == 0);
  char* name = put(NULL, 4096);
  CHECK(COLD(getcwd, name, 4096) > 0 && strstr(name, "/folder") != NULL);
  const long file = COLD(openat, AT_FDCWD, text("first"), O_RDWR | O_CREAT | O_EXCL, 0600);
  CHECK(file >= 0 && COLD(write, file, PATTERN(1000), 1000) == 1000);
  CHECK(COLD(rename, text("first"), text("second")) == 0);
  CHECK(COLD(symlinkat, text("second"), AT_FDCWD, text("link")) == 0);
  CHECK(COLD(readlink, text("link"), name, 100) == 6 && strncmp(name, "second", 6) == 0);
  const struct timespec times[] = {{5, 0}, {7, 0}};
  CHECK(COLD(utimensat, AT_FDCWD, text("link"), put(times, sizeof times)) == 0);
  struct stat* status = NEW(struct stat);
  CHECK(COLD(stat, text("link"), status) == 0 && status->st_size == 1000 && status->st_mtime == 7);
  struct statx* extended = NEW(struct statx);
  CHECK(COLD(statx, AT_FDCWD, text("link"), 0, STATX_SIZE, extended) == 0);
  CHECK(extended->stx_size == 1000);
  struct flock* lock = VALUE(struct flock, .l_type = F_WRLCK);
  CHECK(COLD(fcntl, file, F_GETLK, lock) == 0 && lock->l_type == F_UNLCK);
  CHECK(COLD(unlink, text("link")) == 0 && COLD(access, text("link"), F_OK) == -ENOENT);
  CHECK(COLD(access, memset(put(NULL, 6000), 'x', 5999), F_OK) == -ENAMETOOLONG);
  for (size_t size = 4 * KIB; size <= MIB; size *= 16) {
    char* entries = out_zeros(size);
    const long listed = RAW(getdents64, open(".", O_RDONLY), entries, size);
    CHECK(listed > 0 && memmem(entries, listed, "second", 7) != NULL);
  }
  CHECK(COLD(memfd_create, text("name")) >= 0);
}

CASE(transfers) {
  const size_t kLarge = 3 * MIB;
  const int file = pattern_file("data", kLarge), copy = open("copy", O_RDWR | O_CREAT, 0600);
  char* large = out_zeros(kLarge);
  CHECK(RAW(pread64, file, large, kLarge) == (long)kLarge && has_pattern(large, kLarge, 0));
  CHECK(RAW(write, copy, page_out(large, kLarge), kLarge) == (long)kLarge);
  CHECK(lseek(copy, 0, SEEK_SET) == 0 && yields_pattern(copy, kLarge));
  const struct iovec parts[] = {{put(NULL, 100), 100}, {put(NULL, 9000), 9000}};
  CHECK(COLD(preadv2, file, put(parts, sizeof parts), 2, 7) == 9100);
  CHECK(has_pattern(parts[0].iov_base, 100, 7) && has_pattern(parts[1].iov_base, 9000, 107));
  CHECK(COLD(pwritev2, copy, parts, 2, 0, 0, RWF_APPEND) == 9100);
  CHECK(lseek(copy, 0, SEEK_END) == (off_t)kLarge + 9100);
  off_t* offset = VALUE(off_t, 5);
  CHECK(COLD(sendfile, copy, file, offset, 10) == 10 && *offset == 15);
  const int counter = eventfd(42, 0);
  uint64_t* count = NEW(uint64_t);
  CHECK(COLD(read, counter, count, 8) == 8 && *count == 42);
  char* noise = put(NULL, 200);
  CHECK(COLD(getrandom, noise, 200) == 200 && !is_all(noise, 200, 0));
}

CASE(sockets) {
  int* ends = put(NULL, 2 * sizeof(int));
  CHECK(COLD(socketpair, AF_UNIX, SOCK_DGRAM, 0, ends) == 0);
  const int one = ends[0], other = ends[1];
  CHECK(COLD(bind, one, VALUE(struct sockaddr_un, AF_UNIX, "one"), sizeof(struct sockaddr_un)) ==
        0);
  CHECK(COLD(sendto, one, PATTERN(500), 500) == 500);
  char* data = put(NULL, 1000);
  struct sockaddr_un* from = NEW(struct sockaddr_un);
  CHECK(COLD(recvfrom, other, data, 1000, 0, from, VALUE(socklen_t, sizeof *from)) == 500);
  CHECK(has_pattern(data, 500, 0) && strcmp(from->sun_path, "one") == 0);

  struct cmsghdr* rights = put(NULL, CMSG_SPACE(sizeof(int)));
  *rights = (struct cmsghdr){CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS};
  *(int*)CMSG_DATA(rights) = pattern_file("data", 100);
  struct msghdr message = {.msg_iov = VALUE(struct iovec, data, 9),
                           .msg_iovlen = 1,
                           .msg_control = rights,
                           .msg_controllen = CMSG_SPACE(sizeof(int))};
  CHECK(COLD(sendmsg, one, &message) == 9);
  memset(rights, 0, message.msg_controllen);
  CHECK(COLD(recvmsg, other, put(&message, sizeof message)) == 9);
  CHECK(rights->cmsg_type == SCM_RIGHTS && yields_pattern(*(int*)CMSG_DATA(rights), 100));
  message.msg_controllen = 0;
  struct mmsghdr* batch = put((struct mmsghdr[]){{message}, {message}}, 2 * sizeof *batch);
  CHECK(COLD(sendmmsg, one, batch, 2) == 2 && COLD(recvmmsg, other, batch, 2) == 2);

  int* kind = NEW(int);
  CHECK(COLD(getsockopt, one, SOL_SOCKET, SO_TYPE, kind, VALUE(socklen_t, 4)) == 0);
  CHECK(*kind == SOCK_DGRAM);
  const struct sock_fprog filter = {1, VALUE(struct sock_filter, BPF_RET | BPF_K, 0, 0, 100)};
  CHECK(COLD(setsockopt, one, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter) == 0);

  const int listener = socket(AF_UNIX, SOCK_STREAM, 0), client = socket(AF_UNIX, SOCK_STREAM, 0);
  struct sockaddr_un* address = VALUE(struct sockaddr_un, AF_UNIX, "server");
  CHECK(COLD(bind, listener, address, sizeof *address) == 0 && listen(listener, 1) == 0);
  CHECK(COLD(connect, client, address, sizeof *address) == 0);
  CHECK(COLD(accept4, listener, from, VALUE(socklen_t, sizeof *from)) >= 0);
}

CASE(waiting_for_descriptors) {
  int* ends = put(NULL, 2 * sizeof(int));
  CHECK(COLD(pipe2, ends, 0) == 0 && write(ends[1], "abc", 3) == 3);
  const int input = ends[0];
  struct pollfd* request = VALUE(struct pollfd, input, POLLIN);
  CHECK(COLD(poll, request, 1, -1) == 1 && request->revents == POLLIN);
  uint64_t* all = VALUE(uint64_t, ~0UL);
  CHECK(COLD(ppoll, request, 1, VALUE(struct timespec, 9), all, 8) == 1);
  fd_set* readable = NEW(fd_set);
  FD_SET(input, readable);
  FD_SET(ends[1], readable);
  const long pair[] = {(long)all, 8};
  CHECK(COLD(pselect6, 64, readable, 0, 0, VALUE(struct timespec, 9), put(pair, sizeof pair)) == 1);
  CHECK(FD_ISSET(input, readable) && !FD_ISSET(ends[1], readable));
  const int set = epoll_create1(0);
  struct epoll_event* event = VALUE(struct epoll_event, EPOLLIN | EPOLLET, {.u64 = 77});
  CHECK(COLD(epoll_ctl, set, EPOLL_CTL_ADD, input, event) == 0);
  event = NEW(struct epoll_event);
  CHECK(COLD(epoll_pwait, set, event, 1, -1, all, 8) == 1 && event->data.u64 == 77);
  int* waiting = NEW(int);
  CHECK(COLD(ioctl, input, FIONREAD, waiting) == 0 && *waiting == 3);
}

CASE(processes_and_time) {
  struct utsname* system = NEW(struct utsname);
  CHECK(COLD(uname, system) == 0 && strcmp(system->sysname, "Linux") == 0);
  struct rlimit* limit = NEW(struct rlimit);
  CHECK(COLD(prlimit64, 0, RLIMIT_NOFILE, 0, limit) == 0 && limit->rlim_cur > 0);
  cpu_set_t* processors = NEW(cpu_set_t);
  CHECK(COLD(sched_getaffinity, 0, sizeof *processors, processors) > 0 && CPU_COUNT(processors));
  struct timespec* time = NEW(struct timespec);
  CHECK(COLD(clock_gettime, CLOCK_REALTIME, time) == 0 && time->tv_sec > 0);
  time = VALUE(struct timespec, 0, 1000);
  CHECK(COLD(nanosleep, time, time) == 0);
  char* name = put(NULL, 16);
  CHECK(COLD(prctl, PR_SET_NAME, text("renamed")) == 0 && COLD(prctl, PR_GET_NAME, name) == 0);
  CHECK(strcmp(name, "renamed") == 0);
  const pid_t child = fork_apart();
  if (child == 0) {
    char* const words[] = {text("sh"), text("-c"), text("exit $CODE"), NULL};
    char* const environment[] = {text("CODE=7"), NULL};
    COLD(execve, text("/bin/sh"), put(words, sizeof words), put(environment, sizeof environment));
    _exit(1);
  }
  int* status = NEW(int);
  CHECK(COLD(wait4, child, status, 0, NEW(struct rusage)) == child && WEXITSTATUS(*status) == 7);
}

CASE(pointers_inside_an_ioctl_and_calls_without_a_shape) {
  const int handle = socket(AF_INET, SOCK_DGRAM, 0);
  struct ifreq expected[16] = {0};
  struct ifconf list = {sizeof expected, {.ifcu_req = expected}};
  CHECK(ioctl(handle, SIOCGIFCONF, &list) == 0);
  list = (struct ifconf){sizeof expected, {put(NULL, sizeof expected)}};
  CHECK(COLD(ioctl, handle, SIOCGIFCONF, &list) == 0);
  CHECK(memcmp(list.ifc_buf, expected, sizeof expected) == 0);
  CHECK(COLD(swapoff, text("missing")) == RAW(swapoff, "missing"));
  CHECK(COLD(umount2, text("missing"), 0) == RAW(umount2, "missing", 0));
}

CASE(a_call_brings_in_only_what_it_names) {
  const size_t kSize = 8 * MIB;
  char* data = mmap(NULL, kSize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  char* far = data + kSize / 2;
  CHECK(data != MAP_FAILED);
  page_out(fill(data, kSize), kSize);
  enum { kNameMapping = 0x53564d41 };
  const long named = RAW(prctl, kNameMapping, 0, data, kSize - base_page(), "name");
  CHECK(named == 0 || named == -EINVAL);
  struct {
    long fields[4];
    char* stale;
  } frame = {.stale = far};
  const int file = pattern_file("data", 100);
  const unsigned long request = _IOWR('e', 0xbb, frame.fields);
  CHECK(RAW(ioctl, file, request, &frame) == -ENOTTY && RAW(ioctl, file, request, data) == -ENOTTY);
  CHECK(RAW(prctl, PR_SET_NAME, "renamed", far, far, far) == 0);
  CHECK(!is_paged() || resident_bytes(far, MIB) == 0);
  CHECK(has_pattern(data, kSize, 0) && has_pattern(page_out(data, kSize), kSize, 0));
}

CASE(a_bad_address_is_still_refused) {
  char* guarded = block(64 * KIB);
  CHECK(mprotect(guarded, 64 * KIB, PROT_NONE) == 0);
  out_pattern(64 * KIB);
  const int file = pattern_file("data", 100);
  char* const addresses[] = {guarded, (char*)8, (char*)(1UL << 20), (char*)(1UL << 60)};
  for (size_t index = 0; index < COUNT(addresses); ++index) {
    char* bad = addresses[index];
    CHECK(RAW(access, bad, F_OK) == -EFAULT && RAW(fstat, file, bad) == -EFAULT);
    CHECK(RAW(pread64, file, bad, 10) == -EFAULT && RAW(pwrite64, file, bad, 10) == -EFAULT);
    CHECK(RAW(readv, file, bad, 1) == -EFAULT && RAW(rt_sigsuspend, bad, 8) == -EFAULT);
    CHECK(RAW(rt_sigprocmask, -1, bad, 0, 8) == -EFAULT);
    CHECK(RAW(futex, bad, FUTEX_WAIT_PRIVATE, 1) == -EFAULT);
  }
}

static void* open_in_libc(void* path) {
  cool();
  FILE* stream = fopen(path, "w");
  CHECK(stream != NULL && setvbuf(stream, put(NULL, 4096), _IOFBF, 4096) == 0);
  CHECK(fputs("text", stream) >= 0);
  cool();
  CHECK(fclose(stream) == 0);
  char* resolved = put(NULL, 4096);
  cool();
  CHECK(realpath(path, resolved) != NULL);
  struct stat* status = NEW(struct stat);
  CHECK(COLD(stat, resolved, status) == 0 && status->st_size == 4);
  return NULL;
}

static sem_t called_back;
static void call_back(union sigval path) { open_in_libc(path.sival_ptr), sem_post(&called_back); }

CASE(every_thread_and_child_is_covered) {
  open_in_libc(text("main"));
  join(spawn(open_in_libc, text("thread")));
  struct sigevent event = {.sigev_notify = SIGEV_THREAD, .sigev_notify_function = call_back};
  event.sigev_value.sival_ptr = text("callback");
  timer_t timer;
  CHECK(sem_init(&called_back, 0, 0) == 0 && timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
  CHECK(timer_settime(timer, 0, &(struct itimerspec){.it_value = {0, 1}}, NULL) == 0);
  CHECK(sem_wait(&called_back) == 0);
  pid_t child = fork_apart();
  if (child == 0) _exit(open_in_libc(text("child")) != NULL);
  CHECK(status_of(child) == 0);
  char* path = text("child");
  cool();
  if ((child = vfork()) == 0) _exit(RAW(access, path, F_OK) != 0);
  CHECK(status_of(child) == 0);
  CHECK(putenv(text("CODE=9")) == 0);
  char* command = text("exit $CODE");
  cool();
  CHECK(WEXITSTATUS(system(command)) == 9);
}

static void* fork_and_wait(void* data) {
  const pid_t child = fork();
  if (child == 0) _exit(!has_pattern(data, MIB, 0));
  CHECK(status_of(child) == 0);
  return NULL;
}

CASE(a_thread_on_the_programs_own_stack_forks) {
  void* const stacks[] = {
      block(MIB), mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)};
  void* data = out_pattern(MIB);
  for (size_t index = 0; index < COUNT(stacks); ++index) {
    pthread_attr_t attributes;
    pthread_t thread;
    CHECK(pthread_attr_init(&attributes) == 0);
    CHECK(pthread_attr_setstack(&attributes, stacks[index], MIB) == 0);
    CHECK(pthread_create(&thread, &attributes, fork_and_wait, data) == 0);
    join(thread);
  }
}

static atomic_int sleeper;
static int idle_pipe[2];
static sigjmp_buf escape;
static volatile int signals_seen;
static volatile bool jumps;

static void note_signal(int signal, siginfo_t* info, void* context) {
  const char* stopped = (char*)((ucontext_t*)context)->uc_mcontext.gregs[REG_RIP];
  const char* stack = (char*)((ucontext_t*)context)->uc_mcontext.gregs[REG_RSP];
  CHECK(stopped == after_call || stopped == after_call - 2);
  CHECK((size_t)(stack - (char*)&stopped) < 32 * KIB);
  ++signals_seen;
  if (jumps) siglongjmp(escape, 1);
}

static void* sleep_in_read(void* buffer) {
  sleeper = gettid();
  if (sigsetjmp(escape, 1) != 0) return (void*)-1000;
  return (void*)RAW(read, idle_pipe[0], buffer, 4);
}

static long interrupt_read(char* buffer, int flags) {
  const struct sigaction action = {.sa_sigaction = note_signal, .sa_flags = SA_SIGINFO | flags};
  CHECK(sigaction(SIGUSR1, &action, NULL) == 0 && pipe(idle_pipe) == 0);
  sleeper = signals_seen = 0;
  const pthread_t thread = spawn(sleep_in_read, buffer);
  await_call(&sleeper, SYS_read);
  cool();  // so the sleeper pins nothing
  CHECK(pthread_kill(thread, SIGUSR1) == 0);
  while (signals_seen == 0) usleep(1000);
  CHECK(write(idle_pipe[1], "data", 4) == 4);
  return (long)join(thread);
}

CASE(a_signal_ends_or_restarts_a_call_at_its_own_site) {
  char unmanaged[5] = "";
  char* const buffers[] = {put(NULL, 5), unmanaged};
  for (size_t index = 0; index < COUNT(buffers); ++index) {
    jumps = false;
    CHECK(interrupt_read(buffers[index], 0) == -EINTR);
    CHECK(interrupt_read(buffers[index], SA_RESTART) == 4 && strcmp(buffers[index], "data") == 0);
    jumps = true;
    CHECK(interrupt_read(buffers[index], SA_RESTART) == -1000);
  }
}

static void count_signal(int signal) { ++signals_seen; }

CASE(no_byte_is_lost_or_doubled_under_a_storm_of_signals) {
  enum { kSize = 4 << 20 };
  const int file = pattern_file("data", kSize);
  char* data = out_zeros(kSize);
  CHECK(pipe(idle_pipe) == 0 && signal(SIGALRM, count_signal) != SIG_ERR);
  CHECK(setitimer(ITIMER_REAL, &(struct itimerval){{0, 200}, {0, 200}}, NULL) == 0);
  CHECK(RAW(read, file, data, kSize) == kSize);
  char* byte = put(NULL, 1);
  for (size_t at = 0; signals_seen < 1000; at = (at + 1) % kSize) {
    CHECK(RAW(write, idle_pipe[1], data + at, 1) == 1 && RAW(read, idle_pipe[0], byte, 9) == 1);
    CHECK(*byte == (char)pattern_at(at) && RAW(getppid, 0) > 0);
  }
}

static void clean_up(void* path) { signals_seen = COLD(access, path, F_OK) == 0; }

static void* wait_for_ever(void* semaphore) {
  pthread_cleanup_push(clean_up, text("."));
  sleeper = gettid();
  sem_wait(semaphore);
  pthread_cleanup_pop(0);
  return NULL;
}

static void* cancel_self(void* unused) {
  pthread_cleanup_push(clean_up, text("."));
  pthread_cancel(pthread_self());
  CHECK(read(0, &unused, 0) && false);
  pthread_cleanup_pop(0);
  return NULL;
}

CASE(a_sleeper_pins_nothing_and_can_be_woken_or_cancelled) {
  sem_t unmanaged;
  sem_t* const semaphores[] = {NEW(sem_t), &unmanaged};
  for (int round = 0; round < 8; ++round) {
    sem_t* semaphore = semaphores[round % 2];
    const bool cancels = (round & 2) != 0, is_shared = (round & 4) != 0;
    CHECK(sem_init(semaphore, is_shared, 0) == 0);
    sleeper = signals_seen = 0;
    const pthread_t thread = spawn(wait_for_ever, semaphore);
    await_call(&sleeper, SYS_futex);
    cool();
    CHECK((cancels ? pthread_cancel(thread) : sem_post(semaphore)) == 0);
    CHECK(join(thread) == (cancels ? PTHREAD_CANCELED : NULL) && signals_seen == cancels);
  }
  signals_seen = 0;
  CHECK(join(spawn(cancel_self, NULL)) == PTHREAD_CANCELED && signals_seen == 1);
  int* word = VALUE(int, 5);
  CHECK(COLD(futex, word, FUTEX_WAIT_PRIVATE, 5, VALUE(struct timespec, 0, 1000)) == -ETIMEDOUT);
  CHECK(COLD(futex, word, FUTEX_WAIT, 6) == -EAGAIN && COLD(futex, word, FUTEX_WAKE, 1) == 0);
}

static bool blocks(int signal) {
  uint64_t* mask = NEW(uint64_t);
  CHECK(COLD(rt_sigprocmask, SIG_BLOCK, 0, mask, 8) == 0);
  return (*mask >> (signal - 1) & 1) != 0;
}

SCENE(was_started_with_faults_blocked) { CHECK(blocks(SIGSEGV) && blocks(SIGSYS)); }

CASE(masks_actions_and_stacks_set_inline) {
  CHECK(signal(SIGSEGV, count_signal) == SIG_DFL);
  long* action = put(NULL, 32);
  CHECK(COLD(rt_sigaction, SIGSEGV, put(NULL, 32), action, 8) == 0);
  CHECK(action[0] == (long)count_signal && signal(SIGSEGV, SIG_DFL) == SIG_DFL);
  stack_t* stack = NEW(stack_t);
  CHECK(COLD(sigaltstack, 0, stack) == 0 && stack->ss_flags == SS_DISABLE);
  CHECK(COLD(rt_sigprocmask, SIG_SETMASK, VALUE(uint64_t, ~0UL), 0, 8) == 0);
  CHECK(blocks(SIGSEGV) && blocks(SIGBUS) && blocks(SIGSYS) && blocks(SIGUSR1));
  CHECK(signal(SIGUSR1, count_signal) == SIG_DFL && raise(SIGUSR1) == 0 && signals_seen == 0);
  CHECK(COLD(rt_sigsuspend, VALUE(uint64_t, ~(1UL << (SIGUSR1 - 1))), 8) == -EINTR);
  CHECK(signals_seen == 1 && blocks(SIGUSR1));
  execl("/proc/self/exe", "again", "was_started_with_faults_blocked", NULL);
  CHECK(false);
}

CASE(a_reserved_signal_comes_when_it_is_unblocked_inline) {
  const int reserved[] = {SIGSEGV, SIGBUS, SIGSYS};
  for (size_t index = 0; index < COUNT(reserved); ++index) {
    const uint64_t mask = 1UL << (reserved[index] - 1);
    uint64_t* old = NEW(uint64_t);
    CHECK(signal(reserved[index], count_signal) == SIG_DFL);
    CHECK(RAW(rt_sigprocmask, SIG_BLOCK, &mask, 0, 8) == 0 && raise(reserved[index]) == 0);
    CHECK(signals_seen == (int)index);
    CHECK(COLD(rt_sigprocmask, SIG_UNBLOCK, &mask, old, 8) == 0);
    CHECK(signals_seen == (int)index + 1 && *old == mask);
  }
}

static void touch_and_count(int signal) { signals_seen += has_pattern(out_pattern(MIB), MIB, 0); }

__attribute__((used)) static void run_coroutine(void) {
  char locals[4 * KIB];
  fill(locals, sizeof locals);
  CHECK(signal(SIGUSR1, touch_and_count) == SIG_DFL && raise(SIGUSR1) == 0 && signals_seen == 1);
  CHECK(read(pattern_file("data", MIB), out_zeros(MIB), MIB) == MIB);
  CHECK(has_pattern(locals, sizeof locals, 0));
}

CASE(a_stack_that_no_call_has_announced) {
  char* top = (char*)out_zeros(MIB) + MIB / 2;
  __asm__ volatile("xchg %%rbx, %%rsp\n call run_coroutine\n mov %%rbx, %%rsp"
                   : "+b"(top)
                   :
                   : "rax", "rcx", "rdx", "rsi", "rdi", "r8", "r9", "r10", "r11", "memory");
}

static void answer_filter(int signal, siginfo_t* info, void* context) {
  CHECK(info->si_syscall == SYS_getpgid && info->si_call_addr == after_call);
  ((ucontext_t*)context)->uc_mcontext.gregs[REG_RAX] = COLD(access, text("."), F_OK) + 123;
}

CASE(the_programs_own_sigsys) {
  CHECK(signal(SIGSYS, count_signal) == SIG_DFL && raise(SIGSYS) == 0 && signals_seen == 1);
  sigaction(SIGSYS, &(struct sigaction){.sa_sigaction = answer_filter, .sa_flags = SA_SIGINFO}, 0);
  const struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_getpgid, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const struct sock_fprog filter = {COUNT(rules), put(rules, sizeof rules)};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  CHECK(COLD(seccomp, SECCOMP_SET_MODE_FILTER, 0, &filter) == 0 && RAW(getpgid, 0) == 123);
}

CASE(a_debuggers_child_first_stops_at_its_exec) {
  out_pattern(64 * KIB);
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, 0, 0) != 0) _exit(0);  // a sandbox may refuse it
    RAW(getppid, 0);
    execve("/bin/true", (char*[]){"true", NULL}, NULL);
    _exit(1);
  }
  const int status = status_of(child);
  if (WIFSTOPPED(status)) CHECK(kill(child, SIGKILL) == 0 && WIFSIGNALED(status_of(child)));
  CHECK(status == 0 || WSTOPSIG(status) == SIGTRAP);
}

CASE(the_pagers_descriptors_survive_inline_closes) {
  char* data = out_pattern(MIB);
  for (int number = 3; number < 2000; ++number) RAW(close, number);
  RAW(close_range, 3, ~0U);
  CHECK(has_pattern(data, MIB, 0));
}
