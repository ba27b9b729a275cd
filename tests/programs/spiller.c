// A small job that takes every path to and from the disk, and checks every word.
#include "harness.h"

enum { kOutOfMemory = 3 };

// The one failure that a call may report to the program.
static void* granted(void* result, void* refusal) {
  if (result != refusal) return result;
  CHECK(errno == ENOMEM);
  exit(kOutOfMemory);
}

static void stamp(uint64_t* words, size_t size, uint64_t seed) {
  for (size_t index = 0; index < size / 8; ++index) words[index] = seed + index;
}

static bool is_stamped(const uint64_t* words, size_t size, uint64_t seed) {
  for (size_t index = 0; index < size / 8; ++index) {
    if (words[index] != seed + index) return false;
  }
  return true;
}

SCENE(spill) {
  const size_t small = 4 * MIB, large = 40 * MIB;
  const int file = pattern_file("data", small);
  uint64_t* mapped =
      granted(mmap(NULL, small, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0), MAP_FAILED);
  stamp(mapped, small / 2, 1ul << 40);
  uint64_t* zeros = granted(calloc(small, 1), NULL);
  CHECK(zeros[1000] == 0);
  stamp(zeros, MIB, 2ul << 40);
  uint64_t* array = granted(malloc(large), NULL);
  stamp(array, large, 3ul << 40);
  zeros = granted(realloc(zeros, 2 * small), NULL);
  CHECK(is_stamped(array, large, 3ul << 40));
  CHECK((size_t)granted((void*)pread(file, array, small, 0), (void*)-1) == small);

  CHECK(is_stamped(mapped, small / 2, 1ul << 40));
  CHECK(has_pattern((char*)mapped + small / 2, 4 * KIB, small / 2));
  CHECK(is_stamped(zeros, MIB, 2ul << 40) && is_all((char*)zeros + MIB, small - MIB, 0));
  CHECK(has_pattern(array, small, 0));
  CHECK(is_stamped(array + small / 8, large - small, (3ul << 40) + small / 8));
  CHECK(munmap(mapped, small) == 0);
  puts("right");
}

// Threads add to words all over an array, which makes the pager split its pages into subpages.
enum { kWords = 64 * MIB / 8, kScatterers = 4, kAdditions = 2500 };
static _Atomic uint64_t* counters;
static atomic_bool is_split;
static atomic_size_t additions;

static void* scatter_some(void* first) {
  unsigned seed = (uintptr_t)first;
  for (int left = kAdditions; left > 0; left -= is_split) {
    _Atomic uint64_t* word = counters + rand_r(&seed) % kWords;
    *word += 1ul << 32;
    CHECK(++additions < 100000);
    // Only a subpage can be in memory while a neighbour in its page is not.
    char* near = (char*)((uintptr_t)word ^ (256 * KIB));
    if (!is_split && resident_bytes(word, 1) != 0 && resident_bytes(near, 1) == 0) {
      is_split = resident_bytes(word, 1) != 0;
    }
  }
  return NULL;
}

SCENE(scatter) {
  counters = granted(aligned_alloc(2 * MIB, kWords * 8), NULL);
  stamp((uint64_t*)counters, kWords * 8, 0);
  pthread_t threads[kScatterers];
  for (size_t index = 0; index < kScatterers; ++index) {
    threads[index] = spawn(scatter_some, (void*)(index + 1));
  }
  for (size_t index = 0; index < kScatterers; ++index) join(threads[index]);

  // The kernel reads the first part while it is in subpages.
  static uint64_t copy[MIB / 8];
  const int file = pattern_file("data", 0);
  CHECK((size_t)granted((void*)pwrite(file, counters, MIB, 0), (void*)-1) == MIB);
  CHECK(read(file, copy, MIB) == MIB && memcmp(copy, counters, MIB) == 0);
  size_t total = 0;
  for (size_t index = 0; index < kWords; ++index) {
    CHECK((uint32_t)counters[index] == index);
    total += counters[index] >> 32;
  }
  CHECK(total == additions);
  puts("right");
}
