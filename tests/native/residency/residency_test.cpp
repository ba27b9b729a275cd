#include <cstdarg>
#include <functional>
#include <map>
#include <random>

#include "support/pager.hpp"

namespace ebbtide {
namespace {

void write_each_page(Toucher& toucher, Range range) {
  for (Address page = range.start; page < range.end(); page += kPagerPage) {
    REQUIRE(toucher.write(page, page).ok());
  }
}

bool each_page_holds(Toucher& toucher, Range range) {
  bool right = true;
  for (Address page = range.start; page < range.end(); page += kPagerPage) {
    right = toucher.holds(page, page) && right;
  }
  return right;
}

// Reads one word of each page until the engine has taken to subpages, for a whole pass.
bool walk_until_split(Pager& pager, Toucher& toucher, Range range) {
  for (int pass = 0; pass < 400; ++pass) {
    const std::size_t before = pager.read_bytes();
    REQUIRE(each_page_holds(toucher, range));
    if (pager.read_bytes() == before) return true;
  }
  return false;
}

TEST_CASE("a free page is never written, even once its address is in use again") {
  Pager pager(32);
  Toucher toucher(pager);
  pager.engine.watch();
  pager.engine.occupancy().occupy(pager.pages(0, 24));
  write_each_page(toucher, pager.pages(0, 24));
  pager.engine.occupancy().release(pager.pages(0, 24));
  static_cast<void>(pager.engine.stats());
  pager.engine.occupancy().occupy(pager.pages(0, 48));
  write_each_page(toucher, pager.pages(24, 24));
  CHECK(pager.written_bytes() == 0);
  CHECK(each_page_holds(toucher, pager.pages(24, 24)));
  CHECK(pager.verdict() == "sound");
}

TEST_CASE("a chain of operators is not stopped at each result, and a scan is still seen") {
  constexpr std::size_t kResult = 12, kResults = 15;
  Pager pager(256);
  pager.engine.watch();
  pager.engine.occupancy().occupy(pager.pages(0, kResults * kResult));
  const auto touches_in = [&](auto work) {
    const std::uint64_t before = pager.engine.stats().touches;
    work();
    return pager.engine.stats().touches - before;
  };
  // A new toucher never counts as sparse, which would widen the window for another reason.
  const auto write = [&](std::size_t result) {
    Toucher toucher(pager);
    write_each_page(toucher, pager.pages(result * kResult, kResult));
  };
  const auto scan = [&] {
    for (std::size_t result = 0; result < kResults; ++result) write(result);
  };
  scan();
  const std::uint64_t chained = touches_in([&] {
    for (std::size_t result = 1; result < kResults; ++result) {
      write(result - 1);
      write(result);
      write(result - 1);
    }
  });
  CHECK(chained < (kResults + 2) * kResult);
  CHECK(touches_in(scan) >= kResults * kResult - 4);  // the livelock guard keeps four pages open
}

TEST_CASE("the spill file grows by chunks that a file system can align") {
  Pager pager(16);
  Toucher toucher(pager);
  pager.engine.occupancy().occupy(pager.pages(0, 320));
  write_each_page(toucher, pager.pages(0, 320));
  CHECK(lseek(fileno(pager.spill), 0, SEEK_END) == 64 * kMiB);
}

TEST_CASE("zeros take no frame until written, and clean pages are written once") {
  Pager pager(16);
  Toucher toucher(pager);
  const Range block = pager.pages(0, 40);
  pager.engine.occupancy().occupy(block);
  REQUIRE(pager.engine.zero(block).ok());
  for (Address page = block.start; page < block.end(); page += kPagerPage) {
    CHECK(toucher.holds(page + 8, 0));
  }
  CHECK(pager.engine.stats().frame_bytes == 0);
  write_each_page(toucher, block);
  for (int pass = 0; pass < 3; ++pass) CHECK(each_page_holds(toucher, block));
  CHECK(pager.written_bytes() <= block.size);
  CHECK(pager.engine.stats().frame_bytes <= 16 * kPagerPage);
}

TEST_CASE("a column walk splits its pages, and a pin or a run joins them") {
  const SubpageMethod method = each_method();
  if (4 * sys::page_size() > kPagerPage) return;
  Pager pager(32, {.method = method});
  Toucher toucher(pager);
  const Range block = pager.pages(0, 96);
  pager.engine.occupancy().occupy(block);
  REQUIRE(pager.engine.zero(block).ok());
  write_each_page(toucher, block);
  REQUIRE(walk_until_split(pager, toucher, block));
  CHECK(pager.engine.stats().frame_bytes <= 32 * kPagerPage);

  const std::size_t before = pager.read_bytes();
  for (Address page = block.start; page < block.end(); page += kPagerPage) {
    REQUIRE(toucher.write(page + kPagerPage / 2, ~page).ok());
  }
  CHECK(pager.read_bytes() - before < block.size / 4);
  CHECK(pager.verdict() == "sound");

  const PinRequest request{pager.pages(0, 4), Access::kRead};
  REQUIRE(pager.engine.pin({&request, 1}).ok());
  CHECK(*reinterpret_cast<const std::uint64_t*>(block.start + kPagerPage / 2) == ~block.start);
  pager.engine.unpin({&request, 1});
  bool right = true;
  for (Address at = block.start; at < block.end(); at += sys::page_size()) {
    const std::size_t offset = at % kPagerPage;
    right &= toucher.holds(at, offset == 0 ? at : offset == kPagerPage / 2 ? ~(at - offset) : 0);
  }
  CHECK(right);
  pager.engine.occupancy().release(block);
  static_cast<void>(pager.engine.stats());
  CHECK(pager.ledger.totals().slots.claimed == 0);
  CHECK(pager.verdict() == "sound");
}

TEST_CASE("a column walk goes on in whole pages when the disk has no room for subpages") {
  Pager pager(32, {.slots = 72});
  Toucher toucher(pager);
  const Range block = pager.pages(0, 96);
  pager.engine.occupancy().occupy(block);
  write_each_page(toucher, block);
  for (int pass = 0; pass < 20; ++pass) CHECK(each_page_holds(toucher, block));
  CHECK(pager.verdict() == "sound");
}

TEST_CASE("a random gather keeps its memory while subpages are written behind") {
  if (4 * sys::page_size() > kPagerPage) return;
  Pager pager(32, {.method = each_method(), .max_mapped_subpages = 4096});
  Toucher toucher(pager);
  const Range block = pager.pages(0, 96);
  pager.engine.occupancy().occupy(block);
  write_each_page(toucher, block);
  REQUIRE(walk_until_split(pager, toucher, block));
  std::mt19937_64 random(2);
  std::size_t least = SIZE_MAX;
  for (int step = 0; step < 6000; ++step) {
    std::uint64_t word = 0;
    REQUIRE(toucher.read(block.start + random() % (block.size / 8) * 8, word).ok());
    pager.engine.do_background_work();
    if (step > 3000) least = std::min(least, pager.engine.stats().frame_bytes);
  }
  CHECK(least > 24 * kPagerPage);
  CHECK(pager.verdict() == "sound");
}

// While it lives, `before` sees the number of each of the engine's system calls. If that returns
// false, the call fails.
class Interceptor {
 public:
  explicit Interceptor(std::function<bool(long)> before) {
    before_ = std::move(before);
    sys::gate = &gate;
  }
  ~Interceptor() { sys::gate = &syscall; }

 private:
  static long gate(long number, ...) {
    std::va_list list;
    va_start(list, number);
    std::array<long, 6> words{};
    for (long& word : words) word = va_arg(list, long);
    va_end(list);
    if (!before_(number)) {
      errno = EIO;
      return -1;
    }
    return syscall(number, words[0], words[1], words[2], words[3], words[4], words[5]);
  }
  static inline std::function<bool(long)> before_;
};

bool is_transfer(long call) { return call == SYS_pread64 || call == SYS_pwrite64; }

TEST_CASE("a block that is freed while its page is busy gives up every slot") {
  const SubpageMethod method = each_method();
  for (const bool in_subpages : {false, 4 * sys::page_size() <= kPagerPage}) {
    Pager pager(32, {.method = method});
    Toucher toucher(pager);
    const Range block = pager.pages(0, 96);
    pager.engine.occupancy().occupy(block);
    write_each_page(toucher, block);
    if (in_subpages) REQUIRE(walk_until_split(pager, toucher, block));
    bool is_freed = false;
    const Interceptor interceptor([&](long call) {
      if (is_transfer(call) && !std::exchange(is_freed, true)) {
        pager.engine.occupancy().release(block);
        static_cast<void>(pager.engine.stats());
      }
      return true;
    });
    for (Address page = block.start; !is_freed; page += kPagerPage) {
      std::uint64_t word = 0;
      static_cast<void>(toucher.read(page + kPagerPage / 2, word));
    }
    static_cast<void>(pager.engine.stats());
    CHECK(pager.ledger.totals().slots.claimed == 0);
    CHECK(pager.verdict() == "sound");
  }
}

void offer_nonsense(Pager& pager, std::mt19937_64& random) {
  std::vector<std::uint32_t> first_uses(1 + random() % 5);
  std::vector<PlannedUse> uses(random() % 300);
  for (std::uint32_t& first : first_uses) first = random() % 400;
  for (PlannedUse& use : uses) {
    use = {random(), static_cast<std::int32_t>(random() % 12) - 6, random() % 4 == 0};
    if (random() % 2 == 0) use = {pager.pages(random() % 200, 1).start, PlannedUse::kLongLived, 0};
  }
  Journal& journal = pager.engine.prediction().journal();
  journal.offer({random() % 3, first_uses, uses});
  std::vector<Event> events(journal.unread());
  journal.drain(events);
}

PagerOptions each_kind_of_paging() {
  PagerOptions options{.io_threads = 2};
  SUBCASE("as use decides") {}
  SUBCASE("split and stored regardless") {
    options.splits_regardless = true;
    options.compression = Compression::kAlways;
    options.method = each_method();
  }
  return options;
}

TEST_CASE("threads lose no update, whatever is freed, pinned, zeroed, split or planned") {
  constexpr std::size_t kThreads = 4, kOwnPages = 30;
  Pager pager(24, each_kind_of_paging());
  REQUIRE(pager.engine.start_prediction(nullptr, false).ok());
  Mutex pool_lock;
  const Range common = pager.pages(kThreads * kOwnPages, 40);
  pager.engine.occupancy().occupy(
      {pager.pages(0, 1).start, common.end() - pager.pages(0, 1).start});
  std::atomic<int> wrong{0};

  const auto work = [&](std::size_t thread) {
    std::mt19937_64 random(thread);
    Toucher toucher(pager);
    std::map<Address, std::uint64_t> model;
    const auto forget = [&](Range range) {
      model.erase(model.lower_bound(range.start), model.lower_bound(range.end()));
    };
    for (int step = 0; step < 3000; ++step) {
      const Range own = pager.pages(thread * kOwnPages + random() % kOwnPages, 1);
      const Address page =
          random() % 2 == 0 ? own.start : common.start + random() % 40 * kPagerPage;
      const Address address = page + random() % 4 * (kPagerPage / 4) + 8 * thread;
      const std::uint64_t choice = random() % 200;
      if (choice == 0) {
        const Locked locked(pool_lock);
        pager.engine.occupancy().release(own);
        pager.engine.occupancy().occupy(own);
        pager.engine.prediction().allocated(own);
        forget(own);
      } else if (choice == 1) {
        wrong += !pager.engine.zero(own).ok();
        forget(own);
        model[own.start + 8 * thread] = 0;
      } else if (choice == 2) {
        const PinRequest request{{address, 8}, Access::kWrite};
        wrong += !pager.engine.pin({&request, 1}).ok();
        // A system call under a pin meets no fault.
        wrong += syscall(SYS_getrandom, address, 8, 0) != 8;
        pager.engine.unpin({&request, 1});
        wrong += !toucher.read(address, model[address]).ok();
      } else if (choice == 3) {
        wrong += !pager.engine.rebalance(false).ok();
        if (thread == 0) offer_nonsense(pager, random);
      } else if (choice == 4 && step % 8 == 0) {
        pager.engine.offload_all();
      } else if (choice < 80 || !model.contains(address)) {
        wrong += !toucher.write(address, model[address] = random()).ok();
      } else {
        wrong += !toucher.holds(address, model[address]);
      }
    }
    for (const auto& [address, word] : model) wrong += !toucher.holds(address, word);
  };
  std::vector<std::thread> threads;
  for (std::size_t thread = 0; thread < kThreads; ++thread) threads.emplace_back(work, thread);
  for (std::thread& thread : threads) thread.join();
  CHECK(wrong == 0);
  CHECK(pager.read_bytes() != 0);
  CHECK(pager.verdict() == "sound");
}

TEST_CASE("a failed mapping, read or write loses nothing, in whole pages or in subpages") {
  const SubpageMethod method = each_method();
  if (4 * sys::page_size() > kPagerPage) return;
  Pager pager(32, {.method = method});
  Toucher toucher(pager);
  const Range block = pager.pages(0, 96);
  pager.engine.occupancy().occupy(block);
  write_each_page(toucher, block);
  std::mt19937_64 random(1);
  std::map<Address, std::uint64_t> model;
  int refused = 0;
  for (const bool in_subpages : {false, true}) {
    if (in_subpages) REQUIRE(walk_until_split(pager, toucher, block));
    for (int nth = 0; nth < 40; ++nth) {
      int calls_left = nth, failures_left = nth % 2 == 0 ? 1 : 6;
      const Interceptor interceptor([&](long call) {
        const bool maps = call == SYS_mmap || call == SYS_mremap || call == SYS_mprotect ||
                          call == SYS_ioctl || call == SYS_madvise;
        return !((maps || is_transfer(call)) && calls_left-- <= 0 && failures_left-- > 0);
      });
      while (failures_left > 0) {
        const Address address = block.start + random() % (block.size / 4096) * 4096 + 8;
        const PinRequest request{{address, 8}, Access::kRead};
        const std::uint64_t word = random();
        if (!in_subpages && pager.engine.pin({&request, 1}).ok()) pager.engine.unpin({&request, 1});
        if (toucher.write(address, word).ok()) {
          model[address] = word;
        } else {
          ++refused;
        }
      }
      REQUIRE(pager.verdict() == "sound");
    }
  }
  CHECK(refused > 0);
  CHECK(each_page_holds(toucher, block));
  CHECK(std::ranges::all_of(model,
                            [&](auto each) { return toucher.holds(each.first, each.second); }));
}

TEST_CASE("a damaged slot is refused, in whole pages or in subpages") {
  const SubpageMethod method = each_method();
  for (const bool in_subpages : {false, 4 * sys::page_size() <= kPagerPage}) {
    Pager pager(32, {.method = method});
    Toucher toucher(pager);
    const Range block = pager.pages(0, 96);
    pager.engine.occupancy().occupy(block);
    REQUIRE(pager.engine.zero(block).ok());
    write_each_page(toucher, block);
    if (in_subpages) REQUIRE(walk_until_split(pager, toucher, block));
    for (std::int64_t slot = 0; slot < pager.ledger.totals().slots.ever; ++slot) {
      REQUIRE(pwrite(fileno(pager.spill), "x", 1, slot * kPagerPage + kPagerPage / 2) == 1);
    }
    int refused = 0;
    for (Address page = block.start; page < block.end(); page += kPagerPage) {
      std::uint64_t word = 0;
      refused += toucher.read(page + kPagerPage / 2, word).failure == Failure::kChecksum;
      CHECK(word == 0);
    }
    CHECK(refused >= 64);
  }
}

}  // namespace
}  // namespace ebbtide
