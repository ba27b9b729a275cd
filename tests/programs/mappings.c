// Holes in file mappings, and what the program maps there.
#include <setjmp.h>

#include "harness.h"

enum { kReadWrite = PROT_READ | PROT_WRITE, kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS };
enum { kMoveTo = MREMAP_MAYMOVE | MREMAP_FIXED };

static sigjmp_buf probing;

static void leave_probe(int signal) { siglongjmp(probing, signal); }

// The byte at the address, or -1 if reading it is a crash.
static int peek(const char* address) {
  if (sigsetjmp(probing, 1) != 0) return -1;
  return *(const volatile unsigned char*)address;
}

static bool poke(char* address, char value) {
  if (sigsetjmp(probing, 1) != 0) return false;
  *(volatile char*)address = value;
  return true;
}

static char* map_copy(size_t size) {
  signal(SIGSEGV, leave_probe);
  out_pattern(MIB);
  char* start = mmap(NULL, size, kReadWrite, MAP_PRIVATE, pattern_file("data", size), 0);
  CHECK(start != MAP_FAILED);
  return start;
}

static char* map_zeros_at(char* start, size_t size, int flags) {
  return mmap(start, size, kReadWrite, kAnonymous | flags, -1, 0);
}

CASE(a_mapping_in_a_hole_outlives_both_ends) {
  char* start = map_copy(3 * MIB);
  char* hole = start + MIB;
  CHECK(munmap(hole, MIB) == 0 && map_zeros_at(hole, MIB, MAP_FIXED) == hole);
  page_out(memset(hole, 7, MIB), MIB);
  CHECK(munmap(start, MIB) == 0 && munmap(hole + MIB, MIB) == 0);
  memset(block(3 * MIB), 9, 3 * MIB);
  CHECK(is_all(hole, MIB, 7));
}

// The block is too large for the kernel to put it in the gap.
CASE(a_mapping_over_what_was_unmapped_spares_a_later_block) {
  char* start = map_copy(MIB);
  CHECK(munmap(start, MIB) == 0 && peek(start) == -1);
  char* later = memset(block(4 * MIB), 9, 4 * MIB);
  if (map_zeros_at(start, MIB, MAP_FIXED_NOREPLACE) != start) {
    CHECK(errno == EEXIST && !is_paged());  // the gap had a free neighbour
    return;
  }
  CHECK(is_all(start, MIB, 0) && has_pattern(page_out(fill(start, MIB), MIB), MIB, 0));
  CHECK(is_all(later, 4 * MIB, 9));
}

CASE(a_mapping_after_the_last_byte_outlives_the_file) {
  const size_t page = base_page(), size = MIB + page;
  char* start = map_copy(size);
  char* tail = start + size;
  if (map_zeros_at(tail, page, MAP_FIXED_NOREPLACE) != tail) {
    CHECK(errno == EEXIST && !is_paged());
    return;
  }
  CHECK(has_pattern(start, size, 0) && is_all(tail, page, 0));
  memset(tail, 7, page);
  CHECK(munmap(start, size) == 0 && peek(tail - 1) == -1);
  memset(block(2 * MIB), 9, 2 * MIB);
  CHECK(is_all(tail, page, 7));
}

CASE(a_failed_mapping_leaves_the_hole_and_its_neighbours) {
  char* start = map_copy(3 * MIB);
  CHECK(munmap(start + MIB, MIB) == 0);
  FAILS(mmap(start, 2 * MIB, PROT_READ, MAP_PRIVATE | MAP_FIXED, 999, 0), EBADF);
  CHECK(has_pattern(start, MIB, 0) && peek(start + MIB) == -1 && peek(start + 3 * MIB / 2) == -1);
}

CASE(a_raw_move_into_a_hole_is_seen) {
  char* start = map_copy(2 * MIB);
  char* moved = fill(map_zeros_at(NULL, MIB, 0), MIB);
  CHECK(munmap(start, MIB) == 0);
  CHECK(syscall(SYS_mremap, moved, MIB, MIB, kMoveTo, start) == (long)start);
  CHECK(munmap(start + MIB, MIB) == 0 && yields_pattern(open("data", O_RDONLY), MIB));
  const int copy = pattern_file("copy", 0);
  CHECK(pwrite(copy, start, MIB, 0) == MIB && yields_pattern(copy, MIB));
}

CASE(unmapped_addresses_are_used_again) {
  const size_t size = 64 * MIB;
  const int file = pattern_file("data", 0);
  CHECK(ftruncate(file, size) == 0);
  char *lowest = (char*)UINTPTR_MAX, *highest = NULL;
  for (int round = 0; round < 200; ++round) {
    char* start = mmap(NULL, size, kReadWrite, MAP_PRIVATE, file, 0);
    CHECK(start != MAP_FAILED && start[0] == 0);
    start[0] = 1;
    if (round == 199) page_out(start, 1);
    CHECK(munmap(start, size) == 0);
    if (start < lowest) lowest = start;
    if (start > highest) highest = start;
  }
  CHECK((size_t)(highest - lowest) < 100 * size);
}

// The rest is one scene: seeded calls on a file mapping, with every outcome printed. The test
// compares that with what the kernel prints.

static struct {
  char* start;
  char* outside;  // for mappings that move in; the kernel would put them in the holes
  size_t unit;    // the size of ebbtide's pages
  size_t pages;   // base pages
  int file;
  unsigned seed;
  // Each base page's mapping is numbered, since mremap() takes only one at a time. 0 is a hole.
  int* mapping;
  int mappings;
  // ebbtide refuses to move paged memory that is wired, and to reset a file's protected pages.
  bool* is_unpaged;
  bool* was_wired;
  bool* is_protected;
} area;

struct span {
  size_t first, count;
};

static size_t below(size_t limit) { return rand_r(&area.seed) % limit; }
static char* start_of(struct span span) { return area.start + span.first * base_page(); }
static size_t size_of(struct span span) { return span.count * base_page(); }

// Half of all ends are on a boundary between ebbtide's pages.
static struct span any_span(void) {
  const size_t per_unit = area.unit / base_page();
  size_t first = below(area.pages), end = first + 1 + below(below(2) ? 3 : 4 * per_unit);
  if (below(2)) first = first / per_unit * per_unit;
  if (below(2)) end = (end + per_unit - 1) / per_unit * per_unit;
  return (struct span){first, (end < area.pages ? end : area.pages) - first};
}

static void note_mapping(struct span span, int number, bool is_unpaged) {
  for (size_t page = span.first; page < span.first + span.count; ++page) {
    area.mapping[page] = number;
    area.is_unpaged[page] = is_unpaged;
    area.is_protected[page] = false;
  }
}

static void note_wired(struct span span) {
  const size_t per_unit = area.unit / base_page();
  const size_t end = (span.first + span.count + per_unit - 1) / per_unit * per_unit;
  for (size_t page = span.first / per_unit * per_unit; page < end && page < area.pages; ++page) {
    area.was_wired[page] = true;
  }
}

// The page at the edge of a hole stays wired once the hole is filled.
static void note_edges_of_holes(void) {
  for (size_t page = 0; page < area.pages; ++page) {
    if (area.mapping[page] == 0) note_wired((struct span){page, 1});
  }
}

static bool has_any(const bool* flags, struct span span) {
  return memchr(flags + span.first, true, span.count) != NULL;
}

static bool report(const char* call, struct span span, bool succeeded) {
  printf("%s %zu+%zu: %d\n", call, span.first, span.count, succeeded ? 0 : errno);
  return succeeded;
}

static void map_something(struct span span) {
  const int protections[] = {kReadWrite, kReadWrite, kReadWrite, PROT_READ, PROT_NONE};
  const int kinds[] = {kAnonymous, kAnonymous, MAP_SHARED | MAP_ANONYMOUS, MAP_PRIVATE};
  const int protection = protections[below(COUNT(protections))], kind = kinds[below(COUNT(kinds))];
  const int flags = kind | (below(3) ? MAP_FIXED : MAP_FIXED_NOREPLACE);
  void* got = mmap(start_of(span), size_of(span), protection, flags, area.file, 0);
  if (!report("mmap", span, got == start_of(span))) return;
  const bool is_unpaged = kind != kAnonymous || protection != kReadWrite;
  note_mapping(span, ++area.mappings, is_unpaged);
  if (is_unpaged) note_wired(span);
}

static void protect(struct span span) {
  const int protections[] = {kReadWrite, kReadWrite, PROT_READ, PROT_NONE};
  const int protection = protections[below(COUNT(protections))];
  report("mprotect", span, mprotect(start_of(span), size_of(span), protection) == 0);
  note_wired(span);
  const int number = ++area.mappings;
  for (size_t page = span.first; page < span.first + span.count && area.mapping[page]; ++page) {
    area.is_protected[page] = protection != kReadWrite;
    area.mapping[page] += number << 12;
  }
}

static void move_in(struct span span) {
  char* outside = fill(map_zeros_at(area.outside, size_of(span), MAP_FIXED), size_of(span));
  void* got = mremap(outside, size_of(span), size_of(span), kMoveTo, start_of(span));
  CHECK(report("move in", span, got == start_of(span)));
  CHECK(map_zeros_at(outside, size_of(span), MAP_FIXED) == outside);
  note_mapping(span, ++area.mappings, true);
  note_wired(span);
}

static void move_within(struct span from) {
  size_t count = 1;
  while (count < from.count && area.mapping[from.first + count] == area.mapping[from.first]) {
    ++count;
  }
  from.count = count;
  struct span to = any_span();
  if (to.count > from.count) to.count = from.count;
  // Kernels differ on whether the target survives a move from a hole.
  const int number = area.mapping[from.first];
  if (number == 0 || (has_any(area.was_wired, from) && !area.is_unpaged[from.first])) return;
  void* got = mremap(start_of(from), size_of(from), size_of(to), kMoveTo, start_of(to));
  if (!report("move", from, got == start_of(to))) return;
  note_mapping(from, 0, false);
  note_mapping(to, ++area.mappings, true);
  note_wired(to);
}

static void print_contents(void) {
  uint64_t digest = 0;
  for (size_t page = 0; page < area.pages; ++page) {
    const char* start = area.start + page * base_page();
    digest = digest * 1000003 + peek(start) * 257 + peek(start + base_page() - 1);
  }
  printf("contents %016lx\n", digest);
}

static void make_a_call(void) {
  const struct span span = any_span();
  switch (below(9)) {
    case 0:
    case 1:
      CHECK(report("munmap", span, munmap(start_of(span), size_of(span)) == 0));
      note_mapping(span, 0, false);
      break;
    case 2:
    case 3: map_something(span); break;
    case 4: protect(span); break;
    case 5:
      if (has_any(area.is_protected, span)) break;
      report("madvise", span, madvise(start_of(span), size_of(span), MADV_DONTNEED) == 0);
      report("msync", span, msync(start_of(span), size_of(span), MS_SYNC) == 0);
      break;
    case 6: move_in(span); break;
    default: move_within(span); break;
  }
}

static void write_somewhere(void) {
  const struct span span = any_span();
  const char value = (char)below(256);
  size_t written = 0;
  for (size_t at = 0; at < size_of(span); at += base_page()) {
    written += poke(start_of(span) + at, value);
  }
  printf("wrote %zu of %zu+%zu\n", written, span.first, span.count);
}

// Takes the size of ebbtide's pages, the number of them to map, and the number of seeds.
SCENE(seeded_calls) {
  area.unit = atol(arguments[0]);
  area.pages = atol(arguments[1]) * area.unit / base_page() - 3;
  const size_t size = area.pages * base_page();
  area.file = pattern_file("data", size);
  signal(SIGSEGV, leave_probe);
  area.outside = map_zeros_at(NULL, size, 0);
  area.mapping = calloc(area.pages, sizeof *area.mapping);
  area.is_unpaged = calloc(area.pages, 1);
  area.was_wired = calloc(area.pages, 1);
  area.is_protected = calloc(area.pages, 1);
  for (int seed = 0; seed < atoi(arguments[2]); ++seed) {
    printf("seed %d\n", area.seed = seed);
    area.start = mmap(NULL, size, kReadWrite, MAP_PRIVATE, area.file, 0);
    note_mapping((struct span){0, area.pages}, area.mappings = 1, false);
    memset(area.was_wired, 0, area.pages);
    for (int step = 0; step < 25; ++step) {
      note_edges_of_holes();
      write_somewhere();
      make_a_call();
      // Under --torture this evicts every page. It would land on any addresses freed too soon.
      if (is_paged()) free(memset(block(size), 0xee, size));
      print_contents();
    }
    CHECK(munmap(area.start, size) == 0);
  }
}
