// Memory that the kernel or a device goes on using. The argument is the library to load, if any.
#include <dlfcn.h>
#include <linux/io_uring.h>
#include <sys/uio.h>

#include "harness.h"

enum { kSize = 128 * KIB };

static void* symbol(const char* name) {
  void* found = dlsym(dlopen(arguments[0], RTLD_NOW | RTLD_LOCAL), name);
  CHECK(found != NULL);
  return found;
}

#define CALL(name, ...) ((long (*)())symbol(name))(__VA_ARGS__)

#define WIRES(condition)                 \
  do {                                   \
    char* start = out_pattern(kSize);    \
    CHECK(condition);                    \
    check_stays(start, kSize);           \
    CHECK(has_pattern(start, kSize, 0)); \
    free(start);                         \
  } while (0)
#define REGISTERS(condition) WIRES((condition) && *(void**)symbol("last_registered") == start)

SCENE(locking) {
  WIRES(mlock(start, kSize) == 0);
  WIRES(mlock2(start, kSize, 0) == 0);
  WIRES(syscall(SYS_mlock, start, kSize) == 0);
  free(out_pattern(kSize));  // in the same place, and paged again
  FAILS(mlock(block(128 * MIB), 128 * MIB), ENOMEM);
  FAILS(mlockall(MCL_CURRENT), ENOMEM);
}

SCENE(drivers) {
  const size_t size = kSize;
  REGISTERS((int)CALL("pin_memory", start, size) == 0);
  REGISTERS((int)CALL("cuMemHostRegister_v2", start, size, 0) == 0);
  REGISTERS((int)CALL("hipHostRegister", start, size, 0) == 0);
  REGISTERS((int)CALL("aclrtHostRegister", start, size, 0, NULL) == 0);
  REGISTERS((int)CALL("aclrtHostRegisterV2", start, size, 0) == 0);
  REGISTERS(CALL("ibv_reg_mr", NULL, start, size, 0) == (long)start);
  REGISTERS((int)CALL("io_uring_register_buffers", NULL, &(struct iovec){start, size}, 1) == 0);

  // As a statically linked CUDA runtime finds its calls.
  int (*look_up)(const char*, void**, int, long, int*) = symbol("cuGetProcAddress_v2");
  int (*host_register)(void*, size_t, unsigned);
  int status;
  CHECK(look_up("cuGetProcAddress", (void**)&look_up, 12000, 0, &status) == 0);
  CHECK(look_up("cuNoSuchCall", (void**)&host_register, 12000, 0, &status) == 500 && status == 500);
  CHECK(look_up("cuMemHostRegister", (void**)&host_register, 6050, 0, &status) == 0);
  REGISTERS(host_register(start, size, 0) == 0);

  void* huge = block(128 * MIB);
  *(void**)symbol("last_registered") = NULL;
  CHECK((int)CALL("cudaHostRegister", huge, 128 * MIB, 0) == 2);
  CHECK(*(void**)symbol("last_registered") == NULL);
}

SCENE(ring) { FAILS(syscall(SYS_io_uring_setup, 8, &(struct io_uring_params){0}), ENOSYS); }
SCENE(ring_by_library) { CHECK((int)CALL("io_uring_queue_init", 8, NULL, 0) == -ENOSYS); }
SCENE(kernel_aio) { FAILS(syscall(SYS_io_setup, 8, &(long){0}), ENOSYS); }
SCENE(rdma) { FAILS(open("/dev/infiniband/ebbtide-test", O_RDWR), EACCES); }

SCENE(fabric) { FAILS(open("/dev/cxi-ebbtide-test", O_RDWR), EACCES); }

SCENE(direct_copy) {
  const struct iovec ours = {&(char){0}, 1}, theirs = {out_pattern(kSize), 1};
  CHECK(process_vm_readv(getpid(), &ours, 1, &theirs, 1, 0) == -1);
  if (errno != EFAULT) puts("forbidden");
}

SCENE(ring_for_libuv) {
  FAILS(syscall(SYS_io_uring_setup, 256, &(struct io_uring_params){0}), ENOSYS);
  FAILS(syscall(SYS_io_uring_setup, 64, &(struct io_uring_params){.flags = IORING_SETUP_SQPOLL}),
        ENOSYS);
}

SCENE(has_rings) { CHECK(syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){0}) >= 0); }

// The kernel reads a file into the frames that it was given, whatever has their address by then.
static void read_into_registered(char* start, bool tagged) {
  struct io_uring_params layout = {0};
  const int ring = syscall(SYS_io_uring_setup, 1, &layout);
  struct iovec buffer = {start, kSize};
  struct io_uring_rsrc_register list = {.nr = 1, .data = (uintptr_t)&buffer};
  CHECK((tagged ? syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS2, &list, sizeof list)
                : syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, &buffer, 1)) == 0);
  check_stays(start, kSize);
  const int both = PROT_READ | PROT_WRITE;
  char* queue = mmap(NULL, 4 * KIB, both, MAP_SHARED, ring, IORING_OFF_SQ_RING);
  struct io_uring_sqe* entry = mmap(NULL, sizeof *entry, both, MAP_SHARED, ring, IORING_OFF_SQES);
  *entry = (struct io_uring_sqe){.opcode = IORING_OP_READ_FIXED,
                                 .fd = pattern_file("data", kSize),
                                 .addr = (uintptr_t)start,
                                 .len = kSize};
  atomic_store((atomic_uint*)(queue + layout.sq_off.tail), 1);
  CHECK(syscall(SYS_io_uring_enter, ring, 1, 1, IORING_ENTER_GETEVENTS, NULL, 0L) == 1);
  CHECK(has_pattern(start, kSize, 0));
}

SCENE(registered_ring_buffers) {
  read_into_registered(out_zeros(kSize), false);
  read_into_registered(out_zeros(kSize), true);
}
