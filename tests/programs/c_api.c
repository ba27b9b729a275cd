// The C interface. Each case takes a kind of device and a spill directory, and accelerators are
// fakes that the test has preloaded.
#include <dlfcn.h>
#include <ebbtide.h>
#include <semaphore.h>

#include "harness.h"

#define PAGE (2 * MIB)
#define OK(call)                                                           \
  do {                                                                     \
    if ((call) != EBBTIDE_OK) {                                            \
      dprintf(2, "%s:%d: %s\n", __FILE__, __LINE__, ebbtide_last_error()); \
      _exit(1);                                                            \
    }                                                                      \
  } while (0)
#define REFUSED(call, status, words) \
  CHECK((call) == EBBTIDE_##status && strstr(ebbtide_last_error(), words) != NULL)

static ebbtide_device* device;
static ebbtide_stream* stream;

static bool is_host(void) { return strcmp(arguments[0], "host") == 0; }

static void open_device(bool has_disk) {
  const ebbtide_options options = {.kind = arguments[0],
                                   .budget = 4 * PAGE,
                                   .page_size = PAGE,
                                   .spill_dir = has_disk ? arguments[1] : NULL};
  OK(ebbtide_open(&options, &device));
  OK(ebbtide_create_stream(device, &stream));
}

static ebbtide_stats stats(void) {
  ebbtide_stats found;
  OK(ebbtide_get_stats(device, &found));
  return found;
}

static void close_device(void) {
  CHECK(stats().peak_resident_bytes <= 4 * PAGE);
  OK(ebbtide_close(device));
  long (*fake_get)(const char*) = dlsym(RTLD_DEFAULT, "fake_get");
  CHECK(is_host() || fake_get("objects") == 0);
}

struct fill {
  void* address;
  size_t size;
  int value;
};

static void run_fill(void* argument) {
  const struct fill* fill = argument;
  usleep(2000);  // so that whatever fails to wait for it comes first
  memset(fill->address, fill->value, fill->size);
  free(argument);
}

static void launch_fill(ebbtide_stream* on, ebbtide_buffer* buffer, int value) {
  const ebbtide_use use = {.buffer = buffer, .write = true};
  ebbtide_pin* pin;
  OK(ebbtide_pin_buffers(device, &use, 1, on, &pin));
  if (is_host()) {
    struct fill* fill = malloc(sizeof *fill);
    *fill = (struct fill){ebbtide_address(buffer), ebbtide_size(buffer), value};
    OK(ebbtide_submit(on, run_fill, fill));
  } else {
    void (*launch)(int, void*, void*, size_t, int) = dlsym(RTLD_DEFAULT, "fake_launch_fill");
    launch(0, ebbtide_stream_handle(on), ebbtide_address(buffer), ebbtide_size(buffer), value);
  }
  OK(ebbtide_unpin(pin));
}

static ebbtide_buffer* with_value(ebbtide_stream* on, size_t size, int value) {
  ebbtide_buffer* buffer;
  OK(ebbtide_allocate(device, size, on, &buffer));
  launch_fill(on, buffer, value);
  return buffer;
}

static bool has_value(ebbtide_stream* on, ebbtide_buffer* buffer, int value) {
  void* contents;
  ebbtide_event copied;
  OK(ebbtide_allocate_host(device, ebbtide_size(buffer), &contents));
  OK(ebbtide_copy_to_host(on, contents, buffer, 0, ebbtide_size(buffer)));
  OK(ebbtide_record(on, &copied));
  OK(ebbtide_wait_for_event(copied));
  const bool has = is_all(contents, ebbtide_size(buffer), value);
  OK(ebbtide_free_host(device, contents));
  return has;
}

static void* churn(void* argument) {
  ebbtide_stream* own;
  OK(ebbtide_create_stream(device, &own));
  ebbtide_buffer* buffers[6];
  const int first = 10 * (int)(intptr_t)argument;
  for (int at = 0; at < 6; ++at) {
    buffers[at] = with_value(own, PAGE - 512, first + at);
    if (at % 2 == 0) OK(ebbtide_offload(buffers[at], own, NULL));
  }
  for (int at = 0; at < 6; ++at) {
    OK(ebbtide_load(buffers[(at + 1) % 6], own, NULL));
    CHECK(has_value(own, buffers[at], first + at));
  }
  for (int at = 0; at < 6; ++at) OK(ebbtide_free(buffers[at]));
  OK(ebbtide_destroy_stream(own));
  return NULL;
}

CASE(threads_share_a_budget) {
  open_device(true);
  pthread_t threads[2];
  for (intptr_t at = 0; at < 2; ++at) CHECK(!pthread_create(&threads[at], NULL, churn, (void*)at));
  for (int at = 0; at < 2; ++at) CHECK(!pthread_join(threads[at], NULL));
  CHECK(stats().spill_read_bytes > 0 && stats().used_bytes == 0);
  close_device();
}

CASE(moves_follow_the_kernels_before_them) {
  open_device(true);
  ebbtide_stream *transfers, *third;
  ebbtide_event moved;
  OK(ebbtide_create_stream(device, &transfers));
  OK(ebbtide_create_stream(device, &third));
  ebbtide_buffer* buffer = with_value(stream, 2 * PAGE - 512, 7);
  OK(ebbtide_write_back(buffer, transfers, &moved));
  OK(ebbtide_stream_wait(third, moved));
  OK(ebbtide_record(third, &moved));
  for (bool done = false; !done;) OK(ebbtide_query_event(moved, &done));
  CHECK(stats().spill_written_bytes == 2 * PAGE && has_value(stream, buffer, 7));
  CHECK(stats().spill_read_bytes == 0);
  OK(ebbtide_offload(buffer, stream, NULL));
  OK(ebbtide_load(buffer, transfers, &moved));
  OK(ebbtide_wait_for_event(moved));
  CHECK(stats().spill_written_bytes == 2 * PAGE && stats().spill_read_bytes == 2 * PAGE);
  launch_fill(stream, buffer, 8);
  OK(ebbtide_offload(buffer, NULL, &moved));
  OK(ebbtide_trim(device));
  CHECK(stats().resident_bytes == 0);
  OK(ebbtide_stream_wait(stream, moved));
  CHECK(has_value(stream, buffer, 8));
  close_device();
}

CASE(a_freed_block_is_reused_only_after_its_work) {
  open_device(true);
  ebbtide_stream* other;
  OK(ebbtide_create_stream(device, &other));
  ebbtide_buffer *buffer = with_value(stream, 1000, 1), *reused;
  launch_fill(stream, buffer, 2);
  void* address = ebbtide_address(buffer);
  OK(ebbtide_free(buffer));
  OK(ebbtide_allocate(device, 1000, stream, &reused));
  CHECK(ebbtide_address(reused) == address);
  launch_fill(other, reused, 3);
  OK(ebbtide_synchronize(device));
  CHECK(has_value(other, reused, 3));
  close_device();
}

CASE(adopted_memory_gets_what_came_before_its_save) {
  open_device(false);
  static unsigned char small[100], large[PAGE + 100];
  unsigned char* memories[] = {small, large};
  const size_t sizes[] = {sizeof small, sizeof large};
  for (int at = 0; at < 2; ++at) {
    ebbtide_buffer* buffer;
    ebbtide_event saved;
    OK(ebbtide_adopt(device, memories[at], sizes[at], true, &buffer));
    launch_fill(stream, buffer, 1);
    OK(ebbtide_write_back(buffer, stream, &saved));
    launch_fill(stream, buffer, 2);
    OK(ebbtide_wait_for_event(saved));
    CHECK(is_all(memories[at], sizes[at], 1));
    OK(ebbtide_offload(buffer, NULL, NULL));
    memset(memories[at], 3, sizes[at]);
    CHECK(has_value(stream, buffer, 3));
    launch_fill(stream, buffer, 4);
  }
  close_device();
  CHECK(is_all(small, sizeof small, 4) && is_all(large, sizeof large, 4));
}

CASE(a_queued_move_that_fails_is_reported_and_loses_nothing) {
  open_device(false);
  ebbtide_event moved;
  ebbtide_buffer* buffer = with_value(stream, 1000, 5);
  OK(ebbtide_offload(buffer, stream, &moved));
  REFUSED(ebbtide_wait_for_event(moved), OUT_OF_MEMORY, "give it a spill_dir");
  CHECK(has_value(stream, buffer, 5));
  close_device();
}

CASE(mistakes_are_named) {
  ebbtide_options options = {.kind = arguments[0]};
  REFUSED(ebbtide_open(&options, &device), INVALID, "less than a page");
  options.budget = 4 * PAGE, options.page_size = 3 * PAGE;
  REFUSED(ebbtide_open(&options, &device), INVALID, "power of two");
  options.page_size = 0, options.spill_dir = "missing";
  REFUSED(ebbtide_open(&options, &device), FAILED, "'missing'");
  options.kind = "tpu";
  REFUSED(ebbtide_open(&options, &device), FAILED, "no such device");
  options.reserved[7] = 1;
  REFUSED(ebbtide_open(&options, &device), INVALID, "reserved");

  open_device(true);
  ebbtide_buffer *buffer, *constant;
  ebbtide_pin* pin;
  REFUSED(ebbtide_allocate(device, SIZE_MAX, NULL, &buffer), OUT_OF_MEMORY, "budget is 8388608");
  REFUSED(ebbtide_allocate(device, 1, NULL, NULL), INVALID, "NULL");
  REFUSED(ebbtide_free(NULL), INVALID, "NULL");
  REFUSED(ebbtide_wait_for_event((ebbtide_event){0}), INVALID, "NULL");
  REFUSED(ebbtide_free_host(device, &pin), INVALID, "not this device's");
  OK(ebbtide_adopt(device, "text", 4, false, &constant));
  REFUSED(ebbtide_copy_to_device(stream, constant, 0, "next", 4), INVALID, "read-only");
  OK(ebbtide_allocate(device, stats().available_bytes, NULL, &buffer));
  const ebbtide_use uses[] = {{buffer, true}, {constant}, {constant, .offset = 2, .size = 3}};
  REFUSED(ebbtide_pin_buffers(device, uses, 3, NULL, &pin), INVALID, "the buffer has 4");
  REFUSED(ebbtide_pin_buffers(device, uses, 2, NULL, &pin), OUT_OF_MEMORY, "free of pins");
  OK(ebbtide_pin_buffers(device, uses, 1, stream, &pin));
  CHECK(stats().available_bytes == 0);
  REFUSED(ebbtide_free(buffer), INVALID, "pinned");
  REFUSED(ebbtide_offload(buffer, stream, NULL), INVALID, "pinned");
  REFUSED(ebbtide_destroy_stream(stream), INVALID, "has pins");
  REFUSED(ebbtide_wrap_stream(device, ebbtide_stream_handle(stream), &stream), INVALID, "handle");
  if (!is_host()) REFUSED(ebbtide_submit(stream, free, NULL), INVALID, "run kernels");
  const pid_t child = fork();
  if (child == 0) {
    REFUSED(ebbtide_unpin(pin), INVALID, "fork");
    _exit(0);
  }
  int status;
  CHECK(waitpid(child, &status, 0) == child && status == 0);
  close_device();
}

static void wait_at_gate(void* gate) {
  REFUSED(ebbtide_synchronize(device), INVALID, "a task cannot");
  sem_wait(gate);
}

SCENE(a_move_does_not_wait_for_its_stream) {
  open_device(true);
  sem_t gate;
  ebbtide_event moved;
  bool done;
  sem_init(&gate, 0, 0);
  OK(ebbtide_submit(stream, wait_at_gate, &gate));
  ebbtide_buffer* buffer = with_value(stream, PAGE, 1);
  OK(ebbtide_offload(buffer, stream, &moved));
  OK(ebbtide_query_event(moved, &done));
  CHECK(!done && stats().spill_written_bytes == 0);
  sem_post(&gate);
  OK(ebbtide_wait_for_event(moved));
  CHECK(stats().spill_written_bytes == PAGE);
  close_device();
}

SCENE(a_wrapped_stream_orders_moves) {
  open_device(true);
  void* (*create)(int) = dlsym(RTLD_DEFAULT, "fake_create_stream");
  ebbtide_stream* wrapper;
  OK(ebbtide_wrap_stream(device, create(0), &wrapper));
  ebbtide_buffer* buffer = with_value(wrapper, 1000, 6);
  OK(ebbtide_offload(buffer, wrapper, NULL));
  OK(ebbtide_destroy_stream(wrapper));
  CHECK(stats().spill_written_bytes == PAGE && has_value(stream, buffer, 6));
  close_device();
}
