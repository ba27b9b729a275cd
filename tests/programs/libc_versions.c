// What differs from one glibc to another. tests/platforms runs these on older and newer ones.
#include <dlfcn.h>
#include <link.h>
#include <semaphore.h>
#include <spawn.h>

#include "harness.h"

CASE(a_function_is_found_only_if_libc_has_it) {
  const char* names[] = {"fstatat64", "close_range", "sem_clockwait", "pidfd_spawnp", "free_sized"};
  void* libc = dlopen("libc.so.6", RTLD_LAZY);
  void* threads = dlopen("libpthread.so.0", RTLD_LAZY);
  for (size_t index = 0; index < COUNT(names); ++index) {
    const bool has_it = dlsym(libc, names[index]) != NULL || dlsym(threads, names[index]) != NULL;
    CHECK((dlsym(RTLD_DEFAULT, names[index]) != NULL) == has_it);
    CHECK((dlsym(dlopen(NULL, RTLD_LAZY), names[index]) != NULL) == has_it);
  }
  free(out_pattern(64 * KIB));
}

// The first version of posix_spawn() would hand this file to a shell.
CASE(hooks_lead_to_the_current_version) {
  const int file = open("script", O_WRONLY | O_CREAT | O_TRUNC, 0700);
  CHECK(write(file, "exit 0\n", 7) == 7 && close(file) == 0);
  pid_t child;
  char* words[] = {out_text("./script"), NULL};
  CHECK(posix_spawn(&child, words[0], NULL, NULL, words, environ) == ENOEXEC);
}

static sem_t has_lock, may_leave;

static int keep_lock(struct dl_phdr_info* library, size_t size, void* unused) {
  return sem_post(&has_lock), sem_wait(&may_leave), 1;
}

static void* walk_libraries(void* unused) { return dl_iterate_phdr(keep_lock, NULL), NULL; }

// A thread that throws an exception has that lock for a moment.
CASE(a_child_allocates_while_a_lost_thread_has_the_loaders_lock) {
  free(out_pattern(64 * KIB));
  CHECK(sem_init(&has_lock, 0, 0) == 0 && sem_init(&may_leave, 0, 0) == 0);
  const pthread_t walker = spawn(walk_libraries, NULL);
  CHECK(sem_wait(&has_lock) == 0);
  const pid_t child = fork();
  if (child == 0) {
    alarm(20);
    fill(mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), MIB);
    _exit(0);
  }
  CHECK(status_of(child) == 0 && sem_post(&may_leave) == 0);
  join(walker);
}

SCENE(spawns_with_a_pidfd) {
  __typeof(&posix_spawn) start = dlsym(RTLD_DEFAULT, "pidfd_spawn");
  CHECK(start != NULL);
  char* words[] = {out_text("sh"), "-c", out_text("test -n \"$EBBTIDE_JOB\" && exit 7"), NULL};
  char* no_variables[] = {NULL};
  int descriptor, status;
  CHECK(start(&descriptor, out_text("/bin/sh"), NULL, NULL, words, no_variables) == 0);
  CHECK(wait(&status) > 0 && status == W_EXITCODE(7, 0));
}
