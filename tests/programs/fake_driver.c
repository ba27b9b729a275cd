// Stands for the libraries that register memory for DMA. Each call notes what it was given.
#include <stddef.h>
#include <string.h>

const void* last_registered;

static int note(const void* start) { return last_registered = start, 0; }

int cudaHostRegister(void* start, size_t size, unsigned flags) { return note(start); }
int cuMemHostRegister_v2(void* start, size_t size, unsigned flags) { return note(start); }
int hipHostRegister(void* start, size_t size, unsigned flags) { return note(start); }
int aclrtHostRegister(void* start, size_t size, int type, void** mapped) { return note(start); }
int aclrtHostRegisterV2(void* start, size_t size, unsigned flags) { return note(start); }
void* ibv_reg_mr(void* domain, void* start, size_t size, int access) { return note(start), start; }
int io_uring_queue_init(unsigned entries, void* ring, unsigned flags) { return 0; }
int io_uring_register_buffers(void* ring, void* const* buffers, unsigned count) {
  return note(buffers[0]);
}

static int register_privately(void* start, size_t size, unsigned flags) { return note(start); }

static int look_up(const char* name, void** function, int version, long flags, int* status) {
  *function = strcmp(name, "cuGetProcAddress") == 0    ? (void*)look_up
              : strcmp(name, "cuMemHostRegister") == 0 ? (void*)register_privately
                                                       : NULL;
  return *status = *function != NULL ? 0 : 500;
}
extern __typeof(look_up) cuGetProcAddress_v2 __attribute__((alias("look_up")));
