// After pthread_exit() in main, the process exits with the last of the program's threads.
#include "harness.h"

static const size_t kSize = 8 * MIB;  // enough for the process to start its budget monitor
static void* paged_out;

static void check_block(void) { CHECK(has_pattern(paged_out, kSize, 0)); }

CASE(exit_handlers_can_touch_paged_memory) {
  paged_out = out_pattern(kSize);
  CHECK(atexit(check_block) == 0);
  pthread_exit(NULL);
}
