// Seeded calls on anonymous memory, with every outcome printed. The test compares that with what
// the kernel prints.
#include <setjmp.h>

#include "harness.h"

enum { kReadWrite = PROT_READ | PROT_WRITE, kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS };
enum { kMoveTo = MREMAP_MAYMOVE | MREMAP_FIXED, kKeepSource = 4 };

static struct {
  char* start;
  size_t unit;   // the size of ebbtide's pages
  size_t pages;  // base pages
  int file, sink;
  unsigned seed;
  // Each base page's mapping is numbered, since kernels differ on mremap() of several. 0 is a hole.
  int* mapping;
  int mappings;
  bool* is_private;
} area;

struct span {
  size_t first, count;
};

static size_t below(size_t limit) { return rand_r(&area.seed) % limit; }
static char* page_at(size_t page) { return area.start + page * base_page(); }
static char* start_of(struct span span) { return page_at(span.first); }
static size_t size_of(struct span span) { return span.count * base_page(); }
static size_t end_of(struct span span) { return span.first + span.count; }

static sigjmp_buf probing;

static void leave_probe(int signal, siginfo_t* info, void* context) {
  siglongjmp(probing, 16 * signal + info->si_code);
}

// The word at the address, or else which fault that is.
static long peek(const char* address) {
  const int fault = sigsetjmp(probing, 1);
  return fault != 0 ? -fault : *(const volatile unsigned*)address;
}

static int poke(char* address, unsigned value) {
  const int fault = sigsetjmp(probing, 1);
  if (fault == 0) *(volatile unsigned*)address = value;
  return fault;
}

// In a large span, most pages are passed over. Those near its ends and ebbtide's pages' are not.
static bool is_sampled(struct span span, size_t page) {
  const size_t in_unit = (page + 1) % (area.unit / base_page());
  return page < span.first + 4 || page + 4 >= end_of(span) || in_unit < 4 || page % 61 == 0;
}

static uint64_t digest_of(const char* start, struct span span) {
  uint64_t digest = 0;
  for (size_t page = span.first; page < end_of(span); ++page) {
    if (!is_sampled(span, page)) continue;
    const long first = peek(start + page * base_page());
    digest = digest * 1000003 + first;
    if (first >= 0) digest += 31 * peek(start + (page + 1) * base_page() - sizeof(unsigned));
  }
  return digest;
}

static void print_contents(struct span span) {
  const size_t first = span.first < 2 ? 0 : span.first - 2;
  const size_t end = end_of(span) + 2 < area.pages ? end_of(span) + 2 : area.pages;
  printf("contents %016lx\n", digest_of(area.start, (struct span){first, end - first}));
}

// Half of all ends are on a boundary between ebbtide's pages.
static struct span any_span(void) {
  const size_t per_unit = area.unit / base_page();
  size_t first = below(area.pages), end = first + 1 + below(below(2) ? 3 : 4 * per_unit);
  if (below(2)) first = first / per_unit * per_unit;
  if (below(2)) end = (end + per_unit - 1) / per_unit * per_unit;
  return (struct span){first, (end < area.pages ? end : area.pages) - first};
}

static bool report(const char* call, struct span span, bool succeeded) {
  printf("%s %zu+%zu: %d\n", call, span.first, span.count, succeeded ? 0 : errno);
  return succeeded;
}

static void note_mapping(struct span span, int number, bool is_private) {
  for (size_t page = span.first; page < end_of(span); ++page) {
    area.mapping[page] = number;
    area.is_private[page] = is_private;
  }
}

static void note_cut(struct span span) {
  for (size_t page = span.first, last = 0; page < end_of(span); ++page) {
    if ((size_t)area.mapping[page] != last) ++area.mappings;
    last = area.mapping[page];
    if (last != 0) area.mapping[page] = area.mappings;
  }
}

static struct span first_mapping_in(struct span span) {
  size_t count = 1;
  while (count < span.count && area.mapping[span.first + count] == area.mapping[span.first]) {
    ++count;
  }
  return (struct span){span.first, count};
}

static bool is_hole(struct span span) {
  return area.mapping[span.first] == 0 && first_mapping_in(span).count == span.count;
}

static int any_protection(void) {
  const int protections[] = {kReadWrite, kReadWrite, kReadWrite, PROT_READ, PROT_NONE};
  return protections[below(COUNT(protections))];
}

static void write_to(struct span span) {
  uint64_t faults = 0;
  for (size_t page = span.first; page < end_of(span); ++page) {
    if (!is_sampled(span, page)) continue;
    const unsigned value = 1 + below(INT32_MAX);
    const int fault = poke(page_at(page), value);
    if (fault == 0) poke(page_at(page + 1) - sizeof value, ~value);
    faults = faults * 1000003 + fault;
  }
  printf("wrote %zu+%zu: %lx\n", span.first, span.count, faults);
}

static void map_something(struct span span) {
  const int others[] = {MAP_SHARED | MAP_ANONYMOUS, MAP_PRIVATE, kAnonymous | MAP_STACK};
  const int kind = below(5) ? kAnonymous : others[below(COUNT(others))];
  const int placing = is_hole(span) && below(2) ? 0 : below(4) ? MAP_FIXED : MAP_FIXED_NOREPLACE;
  // The kernel passes over a hint if it can then align a large mapping.
  const int flags = kind | (placing == 0 && size_of(span) >= 2 * MIB ? MAP_FIXED : placing);
  const int protection = any_protection(), file = below(8) ? area.file : 999;
  const long got =
      below(4) ? (long)mmap(start_of(span), size_of(span), protection, flags, file, 0)
               : syscall(SYS_mmap, start_of(span), size_of(span), protection, flags, file, 0L);
  CHECK(got == -1 || got == (long)start_of(span));
  if (report("mmap", span, got != -1)) note_mapping(span, ++area.mappings, kind == kAnonymous);
}

static void protect(struct span span) {
  const int protection = below(12) ? any_protection() : PROT_READ | PROT_EXEC;
  report("mprotect", span, mprotect(start_of(span), size_of(span), protection) == 0);
  note_cut(span);
}

// Until it is written, a freed page may hold either its old bytes or zeros.
static void free_lazily(struct span span) {
  report("MADV_FREE", span, madvise(start_of(span), size_of(span), MADV_FREE) == 0);
  for (size_t page = span.first; page < end_of(span); ++page) {
    if (area.mapping[page] == 0) continue;
    if (poke(page_at(page), 1) == 0) {
      memset(page_at(page), 3, base_page());
    } else {
      CHECK(madvise(page_at(page), base_page(), MADV_DONTNEED) == 0);
    }
  }
}

static void advise(struct span span) {
  const int choices[] = {MADV_WILLNEED,
                         MADV_RANDOM,
                         MADV_NOHUGEPAGE,
                         MADV_DONTDUMP,
                         MADV_DOFORK,
                         MADV_REMOVE,
                         MADV_WIPEONFORK,
                         MADV_KEEPONFORK,
                         77,
                         -1};
  const int advice = choices[below(COUNT(choices))];
  printf("advice %d ", advice);
  report("madvise", span, madvise(start_of(span), size_of(span), advice) == 0);
  note_cut(span);
}

static void query(struct span span) {
  static unsigned char states[4096];
  report("mincore", span, mincore(start_of(span), size_of(span), states) == 0);
  report("msync", span, msync(start_of(span), size_of(span), MS_ASYNC) == 0);
  const struct span page = {span.first, 1};
  report("pwrite", page, pwrite(area.sink, start_of(page), 64, 0) == 64);
  report("pread", page, pread(area.file, start_of(page), 64, 0) == 64);
}

static void lock(struct span span) {
  span = first_mapping_in((struct span){span.first, span.count < 8 ? span.count : 8});
  report("mlock", span, mlock(start_of(span), size_of(span)) == 0);
  report("MADV_DONTNEED", span, madvise(start_of(span), size_of(span), MADV_DONTNEED) == 0);
  report("munlock", span, munlock(start_of(span), size_of(span)) == 0);
  note_cut(span);
}

// A mapping that has had to move is looked at, and then unmapped.
static void resize(struct span span) {
  const struct span from = first_mapping_in(span), to = {from.first, any_span().count};
  const int number = area.mapping[from.first], flags = below(2) ? MREMAP_MAYMOVE : 0;
  char* got = mremap(start_of(from), size_of(from), size_of(to), flags);
  if (!report("resize", from, got != MAP_FAILED)) return;
  const bool is_private = area.is_private[from.first];
  note_mapping(from, 0, false);
  if (got == start_of(from)) return note_mapping(to, number, is_private);
  printf("moved %016lx\n", digest_of(got, (struct span){0, to.count}));
  CHECK(munmap(got, size_of(to)) == 0);
}

static void move(struct span span) {
  const struct span from = first_mapping_in(span);
  struct span to = any_span();
  // Kernels differ on whether the target survives a move from a hole.
  if (is_hole(from)) return;
  const bool is_private = area.is_private[from.first];
  const bool keeps = is_private && to.first + from.count <= area.pages && below(4) == 0;
  if (keeps) to.count = from.count;
  void* got = mremap(start_of(from), size_of(from), size_of(to),
                     kMoveTo | (keeps ? kKeepSource : 0), start_of(to));
  if (!report("move", from, got == start_of(to))) return;
  note_mapping(from, keeps ? ++area.mappings : 0, is_private);
  note_mapping(to, ++area.mappings, is_private);
  print_contents(to);
}

static void make_a_call(struct span span) {
  const size_t choice = below(20);
  if (choice < 2) {
    CHECK(report("munmap", span, munmap(start_of(span), size_of(span)) == 0));
    note_mapping(span, 0, false);
  } else if (choice < 6) {
    map_something(span);
  } else if (choice < 10) {
    protect(span);
  } else if (choice < 12) {
    report("MADV_DONTNEED", span, madvise(start_of(span), size_of(span), MADV_DONTNEED) == 0);
  } else {
    void (*const others[])(struct span) = {free_lazily, advise, query, lock,
                                           resize,      resize, move,  move};
    others[choice - 12](span);
  }
}

// Under --torture an allocation evicts every page. Larger pages leave for lack of room.
static void press(void) {
  if (is_paged() && area.unit < MIB) free(memset(block(64 * KIB), 0xee, 64 * KIB));
}

static void take_steps(int steps) {
  for (int step = 0; step < steps; ++step) {
    const struct span span = any_span();
    write_to(below(2) ? span : any_span());
    if (below(2)) press();
    make_a_call(span);
    if (below(2)) press();
    print_contents(span);
  }
  print_contents((struct span){0, area.pages});
}

// The parent goes on first, while both share their pages.
static void take_steps_on_both_sides_of_a_fork(void) {
  int turn[2];
  char token = 0;
  CHECK(pipe(turn) == 0 && fflush(stdout) == 0);
  const pid_t child = fork();
  if (child == 0) {
    CHECK(read(turn[0], &token, 1) == 1);
    area.seed = ~area.seed;
    take_steps(8);
    _exit(fflush(stdout));
  }
  take_steps(8);
  CHECK(fflush(stdout) == 0 && write(turn[1], &token, 1) == 1 && status_of(child) == 0);
  CHECK(close(turn[0]) == 0 && close(turn[1]) == 0);
}

// Takes the size of ebbtide's pages, the number of them to map, and the number of seeds.
SCENE(seeded_calls) {
  area.unit = atol(arguments[0]);
  area.pages = atol(arguments[1]) * area.unit / base_page() - 3;
  const size_t size = area.pages * base_page();
  area.file = pattern_file("data", 5 * area.unit);
  area.sink = pattern_file("sink", 0);
  area.mapping = calloc(area.pages, sizeof *area.mapping);
  area.is_private = calloc(area.pages, 1);
  const struct sigaction probe = {.sa_sigaction = leave_probe, .sa_flags = SA_SIGINFO};
  CHECK(sigaction(SIGSEGV, &probe, NULL) == 0 && sigaction(SIGBUS, &probe, NULL) == 0);
  for (int seed = 0; seed < atoi(arguments[2]); ++seed) {
    printf("seed %d\n", area.seed = seed);
    // The last base page is left alone, so that nothing grows beyond the area.
    area.start =
        mmap(NULL, size + base_page(), seed % 4 ? kReadWrite : PROT_NONE, kAnonymous, -1, 0);
    CHECK(mmap(area.start + size, base_page(), PROT_NONE, MAP_PRIVATE | MAP_FIXED, area.file, 0) !=
          MAP_FAILED);
    note_mapping((struct span){0, area.pages}, area.mappings = 1, true);
    write_to((struct span){0, area.pages});
    take_steps(20);
    take_steps_on_both_sides_of_a_fork();
    take_steps(5);
    CHECK(munmap(area.start, size + base_page()) == 0);
  }
}
