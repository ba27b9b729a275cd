// Paths, structures and arguments that lie in managed blocks.
#include <dirent.h>
#include <poll.h>
#include <sched.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/time.h>
#include <sys/utsname.h>
#include <time.h>

#include "harness.h"

CASE(paths) {
  CHECK(mkdir(out_text("folder"), 0700) == 0);
  CHECK(write(open(out_text("folder/a"), O_WRONLY | O_CREAT, 0600), "abc", 3) == 3);
  CHECK(rename(out_text("folder/a"), out_text("folder/b")) == 0);
  CHECK(symlink(out_text("folder/b"), out_text("link")) == 0);
  struct stat* found = OUT(struct stat);
  CHECK(stat(out_text("link"), found) == 0 && found->st_size == 3);
  char* text = out_zeros(4096);
  CHECK(readlink(out_text("link"), text, 4096) == 8 && strcmp(text, "folder/b") == 0);
  CHECK(getcwd(out_zeros(4096), 4096) != NULL && realpath(out_text("link"), out_zeros(4096)));
  CHECK(realpath(out_text("link"), NULL) != NULL);  // which its first version refuses
  CHECK(fopen(out_text("link"), "r") != NULL && opendir(out_text("folder")) != NULL);
  CHECK(lutimes(out_text("link"), NULL) == 0);
  CHECK(mkostemps(out_text("nameXXXXXX.txt"), 4, 0) >= 0);
  struct dirent** entries;
  CHECK(scandirat(AT_FDCWD, out_text("folder"), &entries, NULL, NULL) == 3);
  CHECK(getdents64(open("folder", O_RDONLY), out_zeros(MIB), MIB) > 0);
  CHECK(syscall(SYS_getdents64, open("folder", O_RDONLY), out_zeros(MIB), MIB) > 0);
  CHECK(syscall(SYS_unlinkat, AT_FDCWD, out_text("folder/b"), 0) == 0);
  FAILS(access(out_text("folder/b"), F_OK), ENOENT);
}

CASE(structures) {
  int* ends = out_zeros(2 * sizeof(int));
  CHECK(pipe(ends) == 0 && write(ends[1], "abc", 3) == 3);
  int* waiting = OUT(int);
  CHECK(ioctl(ends[0], FIONREAD, waiting) == 0 && *waiting == 3);
  CHECK(poll(OUT_VALUE(struct pollfd, ends[0], POLLIN), 1, -1) == 1);
  const int set = epoll_create1(0);
  CHECK(epoll_ctl(set, EPOLL_CTL_ADD, ends[0], OUT_VALUE(struct epoll_event, EPOLLIN)) == 0);
  CHECK(epoll_wait(set, OUT(struct epoll_event), 1, -1) == 1);
  CHECK(getsockopt(socket(AF_UNIX, SOCK_STREAM, 0), SOL_SOCKET, SO_TYPE, OUT(int),
                   OUT_VALUE(socklen_t, sizeof(int))) == 0);
  CHECK(uname(OUT(struct utsname)) == 0 && getrusage(RUSAGE_SELF, OUT(struct rusage)) == 0);
  CHECK(sched_getaffinity(0, sizeof(cpu_set_t), OUT(cpu_set_t)) == 0);
  CHECK(sched_getparam(0, OUT(struct sched_param)) == 0);
  CHECK(getresuid(OUT(uid_t), OUT(uid_t), OUT(uid_t)) == 0);
  CHECK(clock_gettime(CLOCK_THREAD_CPUTIME_ID, OUT(struct timespec)) == 0);
  CHECK(clock_getres(CLOCK_THREAD_CPUTIME_ID, OUT(struct timespec)) == 0);
  CHECK(nanosleep(OUT_VALUE(struct timespec, 0, 1), NULL) == 0);
  CHECK(signalfd(-1, OUT(sigset_t), 0) >= 0);
  CHECK(pthread_getname_np(pthread_self(), out_zeros(16), 16) == 0);
  const size_t pages = 100000;
  void* range = mmap(NULL, pages * base_page(), PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(mincore(range, pages * base_page(), out_zeros(pages)) == 0);
}

// Exits with 7 if it gets its argument and its variable whole.
static char script[] = "test ${#1} = 100000 -a \"$NAME\" = value && exit 7";

static char* long_word(void) {
  char* word = memset(block(100001), 'x', 100000);
  word[100000] = '\0';
  return page_out(word, 100001);
}

#define STARTS(fork, call)                       \
  do {                                           \
    const pid_t child = fork();                  \
    if (child == 0) _exit((call, 1));            \
    CHECK(status_of(child) == W_EXITCODE(7, 0)); \
  } while (0)

CASE(exec_arguments) {
  char* given[] = {out_text("sh"), "-c", out_text(script), "sh", long_word(), NULL};
  char* variables[] = {out_text("NAME=value"), NULL};
  char** words = out_copy(given, sizeof given);
  char** environment = out_copy(variables, sizeof variables);
  char* path = out_text("/bin/sh");
  STARTS(fork, execve(path, words, environment));
  STARTS(fork, execvpe(given[0], words, environment));
  STARTS(fork, fexecve(open("/bin/sh", O_RDONLY), words, environment));
  STARTS(fork, syscall(SYS_execve, path, words, environment));
  STARTS(fork, execle(path, "sh", "-c", given[2], "sh", given[4], NULL, environment));
  STARTS(vfork, execve(path, words, environment));
  page_out(given[4], 100001);
  pid_t* child = OUT(pid_t);
  CHECK(posix_spawn(child, page_out(path, 8), NULL, NULL, words, environment) == 0);
  CHECK(status_of(*child) == W_EXITCODE(7, 0));
}

// libc starts these shells by inner calls, with the environment as it is.
CASE(shell_commands) {
  char* variable = out_text("NAME=value");
  CHECK(putenv(variable) == 0);
  press_out(variable, 11, 16);
  CHECK(system(out_text("test $NAME = value && exit 7")) == W_EXITCODE(7, 0));

  char* variables[] = {out_text("NAME=other"), NULL};
  environ = out_copy(variables, sizeof variables);
  CHECK(pclose(popen(out_text("test $NAME = other && exit 7"), "r")) == W_EXITCODE(7, 0));
}
