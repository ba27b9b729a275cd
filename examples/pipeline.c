// Works on eight times its budget from C. One stream computes, while another offloads the chunk
// before and loads the chunk after.
//
//   dir=$(python -c 'import ebbtide; print(ebbtide.c_api_dir())')
//   cc examples/pipeline.c -I"$dir" -L"$dir" -Wl,-rpath,"$dir" -lebbtide_device -o pipeline
//   ./pipeline /var/tmp
#include <ebbtide.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHUNKS = 32, CHUNK_BYTES = 4 << 20, VALUES = CHUNK_BYTES / sizeof(uint32_t), PASSES = 3 };

static void check(ebbtide_status status) {
  if (status == EBBTIDE_OK) return;
  fprintf(stderr, "pipeline: %s\n", ebbtide_last_error());
  exit(1);
}

static void count_up(void* address) {
  uint32_t* values = address;
  for (uint32_t at = 0; at < VALUES; ++at) values[at] = at;
}

static void triple(void* address) {
  uint32_t* values = address;
  for (uint32_t at = 0; at < VALUES; ++at) values[at] *= 3;
}

// The pin lasts until the stream has run the kernel.
static void launch(ebbtide_device* device, ebbtide_stream* stream, void (*kernel)(void*),
                   ebbtide_buffer* chunk) {
  const ebbtide_use use = {.buffer = chunk, .write = true};
  ebbtide_pin* pin;
  check(ebbtide_pin_buffers(device, &use, 1, stream, &pin));
  check(ebbtide_submit(stream, kernel, ebbtide_address(chunk)));
  check(ebbtide_unpin(pin));
}

int main(int count, char** words) {
  const ebbtide_options options = {.budget = (size_t)CHUNKS * CHUNK_BYTES / 8,
                                   .spill_dir = count > 1 ? words[1] : "/var/tmp"};
  ebbtide_device* device;
  ebbtide_stream *compute, *transfers;
  ebbtide_buffer* chunks[CHUNKS];
  check(ebbtide_open(&options, &device));
  check(ebbtide_create_stream(device, &compute));
  check(ebbtide_create_stream(device, &transfers));
  for (int at = 0; at < CHUNKS; ++at)
    check(ebbtide_allocate(device, CHUNK_BYTES, NULL, &chunks[at]));

  for (int pass = 0; pass < PASSES; ++pass) {
    for (int at = 0; at < CHUNKS; ++at) {
      launch(device, compute, pass == 0 ? count_up : triple, chunks[at]);
      check(ebbtide_load(chunks[(at + 1) % CHUNKS], transfers, NULL));
      check(ebbtide_offload(chunks[at], transfers, NULL));  // after the kernel that pins it
    }
  }

  uint32_t* result;
  size_t wrong = 0;
  check(ebbtide_allocate_host(device, CHUNK_BYTES, (void**)&result));
  for (int at = 0; at < CHUNKS; ++at) {
    ebbtide_event copied;
    check(ebbtide_copy_to_host(compute, result, chunks[at], 0, CHUNK_BYTES));
    check(ebbtide_record(compute, &copied));
    check(ebbtide_wait_for_event(copied));
    for (uint32_t value = 0; value < VALUES; ++value) wrong += result[value] != 9 * value;
  }
  ebbtide_stats stats;
  check(ebbtide_get_stats(device, &stats));
  printf("%zu wrong values; %zu MiB at the peak, for %d MiB of buffers\n", wrong,
         stats.peak_resident_bytes >> 20, CHUNKS * (CHUNK_BYTES >> 20));
  check(ebbtide_close(device));
  return wrong != 0;
}
