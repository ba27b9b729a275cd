// The malloc family, and the calls that change mappings.
#include <malloc.h>

#include "harness.h"

enum { kSize = MIB + 13, kMapped = MIB };
enum { kReadWrite = PROT_READ | PROT_WRITE };

static void check_block(void* start, size_t alignment, size_t size) {
  CHECK(start != NULL && (uintptr_t)start % alignment == 0);
  const size_t usable = malloc_usable_size(start);
  CHECK(usable >= size);
  char* neighbour = memset(malloc(size), 9, size);
  CHECK(has_pattern(page_out(fill(start, usable), usable), usable, 0));
  CHECK(is_all(neighbour, size, 9));
  free(neighbour);
  free(start);
}

CASE(every_allocator_is_aligned_and_paged) {
  check_block(malloc(kSize), 16, kSize);
  check_block(calloc(kSize, 1), 16, kSize);
  check_block(realloc(NULL, kSize), 16, kSize);
  check_block(reallocarray(NULL, kSize, 1), 16, kSize);
  check_block(valloc(kSize), base_page(), kSize);
  check_block(pvalloc(kSize), base_page(), MIB + base_page());
  check_block(memalign(3000, kSize), 4096, kSize);
  for (size_t alignment = 8; alignment <= 256 * MIB; alignment *= 32) {
    void* start = NULL;
    CHECK(posix_memalign(&start, alignment, kSize) == 0);
    check_block(start, alignment, kSize);
    check_block(aligned_alloc(alignment, 64 * KIB), alignment, 64 * KIB);
  }
}

#define REFUSED(call) CHECK((errno = 0, (call) == NULL) && errno == ENOMEM)

CASE(impossible_requests_are_refused) {
  char* kept = out_pattern(kSize);
  void* start = kept;
  const size_t sizes[] = {SIZE_MAX, SIZE_MAX - 63, SIZE_MAX - MIB, SIZE_MAX / 2 + 1, 1ul << 60};
  for (size_t index = 0; index < COUNT(sizes); ++index) {
    const volatile size_t size = sizes[index];
    REFUSED(malloc(size));
    REFUSED(calloc(size, 1));
    REFUSED(calloc(size, 16));
    REFUSED(realloc(kept, size));
    REFUSED(reallocarray(kept, size, 16));
    REFUSED(memalign(4096, size));
    REFUSED(pvalloc(size));
    CHECK(posix_memalign(&start, 64, size) == ENOMEM);
  }
  CHECK(posix_memalign(&start, 1ul << 63, kSize) == ENOMEM);
  CHECK(posix_memalign(&start, 1ul << 50, kSize) == ENOMEM);
  CHECK(posix_memalign(&start, 24, kSize) == EINVAL && posix_memalign(&start, 0, kSize) == EINVAL);
  CHECK(start == kept && has_pattern(kept, kSize, 0));
  errno = EDOM;
  free(kept);
  CHECK(errno == EDOM);
}

CASE(round_blocks_take_different_cache_sets) {
  char *first = memset(malloc(4 * MIB), 1, 4 * MIB), *second = malloc(4 * MIB);
  CHECK(!is_paged() || (uintptr_t)(second - first) % (4 * KIB) != 0);
  CHECK(is_all(page_out(first, 4 * MIB), 4 * MIB, 1));
}

CASE(torture_evicts_at_every_allocation) {
  char* kept = fill(block(MIB), MIB);
  void* volatile small = malloc(2 * KIB);
  CHECK(small != NULL && (!is_paged() || resident_bytes(kept, MIB) == 0));
  CHECK(has_pattern(kept, MIB, 0));
}

CASE(a_growing_block_becomes_paged) {
  size_t size = 100;
  char* start = fill(malloc(size), size);
  for (; size < 6 * MIB; size += size / 2) {
    start = realloc(start, size + size / 2);
    CHECK(has_pattern(start, size, 0));
    fill(start, size + size / 2);
    CHECK(malloc(size) != NULL);  // in the way of some of the steps
  }
  for (page_out(start, size); size > 10; size /= 3) {
    start = realloc(start, size);
    CHECK(has_pattern(start, size, 0));
  }
  CHECK(realloc(block(MIB), 0) == NULL);
}

CASE(libc_can_grow_and_free_a_managed_block) {
  FILE* stream = fmemopen(memset(block(MIB), 'x', MIB), MIB, "r");
  size_t room = 64 * KIB;
  char* line = out_zeros(room);
  CHECK(getline(&line, &room, stream) == MIB && is_all(line, MIB, 'x'));
  free(line);
}

CASE(zeros_are_zeros_wherever_they_land) {
  unsigned seed = 1;
  struct {
    char* start;
    size_t size;
  } live[24] = {0};
  for (int step = 0; step < 300; ++step) {
    const size_t index = rand_r(&seed) % COUNT(live);
    CHECK(is_all(live[index].start, live[index].size, 1 + index));
    free(live[index].start);
    const size_t size = 1 + rand_r(&seed) % (step % 2 == 0 ? 20 * KIB : MIB);
    char* start = calloc(size, 1);
    CHECK(is_all(start, size, 0));
    live[index].start = memset(start, 1 + index, size);
    live[index].size = size;
  }
}

CASE(advice_on_a_block) {
  char* start = out_pattern(kMapped);
  const size_t page = base_page();
  const int hints[] = {MADV_WILLNEED, MADV_RANDOM, MADV_DONTDUMP, MADV_DOFORK};
  for (size_t index = 0; index < COUNT(hints); ++index) {
    CHECK(madvise(start, kMapped, hints[index]) == 0);
  }
  FAILS(madvise(start, kMapped, 9999), EINVAL);
  FAILS(madvise(start + 1, page, MADV_DONTNEED), EINVAL);
  CHECK(madvise(start + page, kMapped - 2 * page, MADV_DONTNEED) == 0);
  page_out(start, page);
  CHECK(has_pattern(start, page, 0) && is_all(start + page, kMapped - 2 * page, 0));
  CHECK(has_pattern(start + kMapped - page, page, kMapped - page));
}

CASE(lifting_a_guard_page_leaves_the_rest_paged) {
  char* start = out_pattern(kMapped);
  CHECK(mprotect(start, base_page(), PROT_NONE) == 0);
  CHECK(mprotect(start, kMapped, kReadWrite) == 0 && has_pattern(start, kMapped, 0));
  page_out(start + kMapped / 2, kMapped / 2);
  CHECK(mprotect(start, base_page(), PROT_NONE) == 0);
  CHECK(mprotect(start, base_page(), kReadWrite) == 0);
  free(start);
  CHECK(has_pattern(out_pattern(kMapped), kMapped, 0));
}

static char* map_copy(int file, size_t size, off_t offset) {
  char* start = mmap(NULL, size, kReadWrite, MAP_PRIVATE, file, offset);
  CHECK(start != MAP_FAILED);
  return start;
}

// Overwrites a part of a mapping, and pages that out.
static void scribble(char* start, size_t size) { page_out(memset(start, 0xff, size), size); }

CASE(a_private_mapping_keeps_its_writes_to_itself) {
  const size_t page = base_page();
  const int file = pattern_file("data", kSize);
  char* start = map_copy(file, kSize - page, page);
  CHECK(close(file) == 0 && has_pattern(start, kSize - page, page));
  scribble(start + 100, kSize - page - 101);
  CHECK(msync(start, kSize - page, MS_SYNC) == 0);
  CHECK(has_pattern(start, 100, page) && is_all(start + 100, kSize - page - 101, 0xff));
  CHECK(has_pattern(start + kSize - page - 1, 1, kSize - 1) && start[kSize - page] == 0);
  CHECK(munmap(start, kSize - page) == 0 && yields_pattern(open("data", O_RDONLY), kSize));
}

CASE(the_kernel_reads_and_writes_a_private_mapping) {
  const int file = pattern_file("data", kMapped);
  char* start = map_copy(file, kMapped, 0);
  const int copy = pattern_file("copy", 0);
  CHECK(pwrite(copy, start, kMapped, 0) == kMapped && yields_pattern(copy, kMapped));
  CHECK(pread(file, start, kMapped, 7) == kMapped - 7);
  CHECK(has_pattern(page_out(start, kMapped), kMapped - 7, 7));
}

CASE(dropped_pages_show_the_file_again) {
  const size_t page = base_page();
  char* start = map_copy(pattern_file("data", kMapped), kMapped, 0);
  scribble(start, kMapped / 2);
  CHECK(madvise(start + page, kMapped - page, MADV_DONTNEED) == 0);
  CHECK(is_all(start, page, 0xff) && has_pattern(start + page, kMapped - page, page));

  // Once protected, the pages cannot be rewritten: a refusal will do, but zeros will not.
  scribble(start, kMapped / 2);
  CHECK(mprotect(start, kMapped, PROT_READ) == 0);
  if (madvise(start, kMapped, MADV_DONTNEED) == 0) {
    CHECK(has_pattern(start, kMapped, 0));
  } else {
    CHECK(is_all(start, kMapped / 2, 0xff));
  }
}

CASE(a_mapping_goes_piece_by_piece) {
  const size_t quarter = kMapped / 4;
  const int file = pattern_file("data", kMapped);
  for (int round = 0; round < 3; ++round) {
    char* start = map_copy(file, kMapped, 0);
    CHECK(has_pattern(start, kMapped, 0));
    scribble(start, 3 * quarter);
    CHECK(munmap(start + quarter, quarter) == 0);
    CHECK(mmap(start, quarter, kReadWrite, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) ==
          start);
    CHECK(is_all(start, quarter, 0) && is_all(start + 2 * quarter, quarter, 0xff));
    CHECK(has_pattern(start + 3 * quarter, quarter, 3 * quarter));
    CHECK(munmap(start, quarter) == 0 && munmap(start + 2 * quarter, 2 * quarter) == 0);
  }
}

CASE(a_mapping_shrinks_and_grows) {
  char* start = map_copy(pattern_file("data", 4 * kMapped), 2 * kMapped, 0);
  scribble(start, kMapped / 2);
  scribble(start + kMapped, kMapped);
  CHECK(mremap(start, 2 * kMapped, kMapped, 0) == start);
  start = mremap(start, kMapped, 4 * kMapped, MREMAP_MAYMOVE);
  CHECK(start != MAP_FAILED && is_all(start, kMapped / 2, 0xff));
  CHECK(has_pattern(start + kMapped / 2, 7 * kMapped / 2, kMapped / 2));
  memset(start, 1, 4 * kMapped);
  CHECK(munmap(start, 4 * kMapped) == 0);
}

// Here the page at the cut is wired, so that a touch beyond it is a crash.
CASE(a_mapping_cut_within_a_page_can_still_be_reset_and_grow) {
  const size_t page = base_page(), cut = kMapped - page;
  char* start = map_copy(pattern_file("data", 2 * kMapped), kMapped, 0);
  scribble(start, kMapped);
  CHECK(mremap(start, kMapped, cut, 0) == start);
  CHECK(madvise(start + cut - page, page, MADV_DONTNEED) == 0);
  start = mremap(start, cut, 2 * kMapped, MREMAP_MAYMOVE);
  CHECK(start != MAP_FAILED && is_all(start, cut - page, 0xff));
  CHECK(has_pattern(start + cut - page, kMapped + 2 * page, cut - page));
}

SCENE(double_free) {
  char* volatile start = out_pattern(kSize);
  free(start);
  free(start);
}

SCENE(write_to_a_protected_mapping) {
  char* start = map_copy(pattern_file("data", kMapped), kMapped, 0);
  scribble(start, kMapped / 2);
  CHECK(mprotect(start, kMapped, PROT_READ) == 0 && is_all(start, kMapped / 2, 0xff));
  ((volatile char*)start)[kMapped - 1] = 1;
}

SCENE(touch_beyond_the_file) {
  out_pattern(kSize);
  ((volatile char*)map_copy(pattern_file("data", kMapped), 2 * kMapped, 0))[kMapped] = 1;
}
