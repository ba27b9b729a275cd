// Prints the processor time of one malloc and free of SIZE bytes among a thousand live blocks, in ns.
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

enum { kLive = 1000, kPairs = 200000, kSteps = 7 };

static double now(void) {
  struct timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return time.tv_sec * 1e9 + time.tv_nsec;
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const size_t size = strtoull(arguments[1], 0, 10);
  static void* volatile live[2 * kLive];
  for (int index = 0; index < 2 * kLive; ++index) live[index] = malloc(size + index % 7 * size / 8);
  for (int index = 0; index < 2 * kLive; index += 2) free(live[index]);
  for (int step = 0; step < kSteps; ++step) {
    const double started = now();
    for (int pair = 0; pair < kPairs; ++pair) {
      live[0] = malloc(size);
      free(live[0]);
    }
    printf("step %.2f\n", (now() - started) / kPairs);
  }
  puts("digest none");
}
