// The residency engine over real host memory, serving touches as the preload does.
#pragma once

#include <doctest/doctest.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdio>
#include <string>
#include <thread>
#include <vector>

#include "backend/host/host_backend.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

inline constexpr std::size_t kPagerPage = 128 * kKiB;

// Runs the calling test once for each. One that this kernel lacks falls back to the next.
inline SubpageMethod each_method() {
  SubpageMethod method = SubpageMethod::kMappings;
  SUBCASE("userfaultfd") { method = SubpageMethod::kUserfaultfd; }
  SUBCASE("guards") { method = SubpageMethod::kGuards; }
  SUBCASE("mappings") {}
  return method;
}

struct PagerOptions {
  int io_threads = 0;
  std::uint32_t slots = 1024;
  bool splits = true;
  bool splits_regardless = false;
  SubpageMethod method = SubpageMethod::kMappings;
  std::size_t max_mapped_subpages = 200;
  Compression compression = Compression::kNever;
  bool uses_direct_io = false;
};

struct Pager {
  explicit Pager(std::size_t frames, PagerOptions options = {}) {
    JobSettings settings;
    settings.max_budget = static_cast<std::int64_t>(frames * kPagerPage);
    settings.page_size = kPagerPage;
    settings.compression = options.compression;
    settings.rows = 3;
    settings.slots = options.slots;
    settings.shares = static_cast<std::uint32_t>(2 * frames);
    settings.spills_to_page_cache = !options.uses_direct_io;
    ("/proc/self/fd/" + std::to_string(fileno(spill))).copy(settings.spill_path.data(), 63);
    REQUIRE(ledger.create(settings).ok());
    REQUIRE(backend.open({.page_size = kPagerPage, .space_bytes = kGiB, .max_frames = 1024}).ok());
    REQUIRE(engine
                .open({.serves_faults = true,
                       .floor = 8,
                       .host_cache = {},
                       .measures_fault_gaps = true,
                       .max_split_pages = options.splits ? kSplitsPerFrame * frames : 0,
                       .mapped_subpage_size = sys::page_size(),
                       .max_mapped_subpages = options.max_mapped_subpages,
                       .splits_regardless = options.splits_regardless})
                .ok());
    backend.open_subpages(options.method);
    engine.load_codecs();
    for (int count = 0; count < options.io_threads; ++count)
      threads.emplace_back([this] { engine.run_io_thread(); });
  }
  ~Pager() {
    engine.stop_io_threads();
    for (std::thread& thread : threads) thread.join();
    std::fclose(spill);
  }

  Range pages(std::size_t first, std::size_t count) const {
    return {backend.space().start + (first + 1) * kPagerPage, count * kPagerPage};
  }
  std::size_t read_bytes() const { return ledger.totals().spill_read_bytes; }
  std::size_t written_bytes() const { return ledger.totals().spill_written_bytes; }
  std::size_t moved_bytes() const {
    return read_bytes() + written_bytes() - ledger.totals().compression_saved_bytes;
  }
  std::string verdict() {
    const char* fault = engine.check();
    return fault == nullptr ? "sound" : fault;
  }

  std::FILE* spill = std::tmpfile();
  Ledger ledger;
  HostBackend backend;
  Residency engine{backend, ledger};
  std::vector<std::thread> threads;
};

// One thread's touches. The kernel makes them, so that a page's protection gives EFAULT, and the
// sanitizers meet no signal.
class Toucher {
 public:
  explicit Toucher(Pager& pager) : pager_(pager) {}
  ~Toucher() { close(scratch_); }

  Status read(Address address, std::uint64_t& word) {
    EBBTIDE_TRY(touch(SYS_pwrite64, address, Access::kRead));
    return status_of(pread(scratch_, &word, sizeof word, 0), Failure::kLedger);
  }
  Status write(Address address, std::uint64_t word) {
    EBBTIDE_TRY(status_of(pwrite(scratch_, &word, sizeof word, 0), Failure::kLedger));
    return touch(SYS_pread64, address, Access::kWrite);
  }
  bool holds(Address address, std::uint64_t expected) {
    std::uint64_t word = 0;
    return read(address, word).ok() && word == expected;
  }

 private:
  Status touch(long call, Address address, Access access) {
    while (syscall(call, scratch_, address, sizeof(std::uint64_t), 0) < 0) {
      bool served = false;
      EBBTIDE_TRY(pager_.engine.fault(address, access, thread_, served));
      if (!served) return {Failure::kNoRoom, EFAULT};
    }
    return {};
  }

  Pager& pager_;
  int scratch_ = memfd_create("scratch", 0);
  FaultingThread thread_{};
};

}  // namespace ebbtide
