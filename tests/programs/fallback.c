// Processes that must page less than all of their memory.
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <sys/prctl.h>

#include "harness.h"

static char* mapping(size_t size) {
  char* start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  CHECK(start != MAP_FAILED);
  return fill(start, size);
}

// Enough of them that the last lies in a slab of its own making.
static char* small_block(void) {
  char* last = NULL;
  for (size_t bytes = 0; bytes < 6 * MIB; bytes += 512) last = fill(malloc(512), 512);
  return last;
}

static void check_new_memory_stays(void) {
  check_stays(small_block(), 512);
  check_stays(mapping(MIB), MIB);
}

// No machine has this device. libc opens it by a call that passes the hooks by.
static void open_accelerator(void) { CHECK(fopen("/dev/accel/absent", "r") == NULL); }

static atomic_bool stops;

static void* count_up(void* counter) {
  size_t count = 0;
  for (; !stops; ++count) CHECK((*(volatile size_t*)counter)++ == count);
  return NULL;
}

SCENE(accelerator) {
  char* earlier_block = small_block();
  char* earlier = page_out(mapping(3 * MIB), 3 * MIB);
  char* reserved = mmap(NULL, 1024 * MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  const pthread_t counter = spawn(count_up, memset(mapping(MIB), 0, MIB));
  open_accelerator();
  FAILS(open("/dev/accel/absent", O_RDWR), ENOENT);
  stops = true;
  join(counter);
  CHECK(mprotect(reserved, MIB, PROT_READ | PROT_WRITE) == 0);
  check_stays(fill(reserved, MIB), MIB);
  check_stays(earlier, 3 * MIB);
  check_new_memory_stays();
  CHECK(has_pattern(earlier, 3 * MIB, 0) && has_pattern(earlier_block, 512, 0));
  free(earlier_block);
  CHECK(munmap(earlier, 3 * MIB) == 0);
}

SCENE(accelerator_after_more_than_the_budget) {
  char* earlier = mapping(80 * MIB);
  open_accelerator();
  CHECK(has_pattern(page_out(earlier, MIB), 80 * MIB, 0));
}

SCENE(from_the_start) { check_new_memory_stays(); }

SCENE(in_a_sandbox) {
  const struct sock_filter rules[] = {
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_prctl, 0, 1),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EINVAL),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  };
  const struct sock_fprog filter = {COUNT(rules), (struct sock_filter*)rules};
  CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
  CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
  execl("/proc/self/exe", "again", "from_the_start", NULL);
  CHECK(false);
}

SCENE(rdma_past_the_hooks) {
  CHECK(fopen("/dev/infiniband/absent", "r") == NULL && errno == EACCES);
  FAILS(syscall(SYS_openat, AT_FDCWD, "/dev/infiniband/absent", O_RDWR), EACCES);
  FAILS(open((char*)8, O_RDONLY), EFAULT);
}
