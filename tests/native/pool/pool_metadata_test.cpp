// The pool's own memory: it stays bounded, and running out of it harms nothing.
#include <doctest/doctest.h>
#include <sys/syscall.h>

#include <array>
#include <cstdarg>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

#include "platform/system.hpp"
#include "pool/pool.hpp"

namespace ebbtide {
namespace {

// While it lives, it refuses every mapping after the first `allowed`, until allow_all() is called.
class RefuseMappings {
 public:
  explicit RefuseMappings(int allowed) {
    allowed_ = allowed;
    refused_ = 0;
    real_gate_ = std::exchange(sys::gate, gate);
  }
  RefuseMappings(const RefuseMappings&) = delete;
  RefuseMappings& operator=(const RefuseMappings&) = delete;
  ~RefuseMappings() { sys::gate = real_gate_; }

  void allow_all() { allowed_ = -1; }
  int refused() const { return refused_; }

 private:
  static long gate(long number, ...) {
    if (number == SYS_mmap && allowed_ == 0) {
      ++refused_;
      errno = ENOMEM;
      return -1;
    }
    if (number == SYS_mmap) --allowed_;
    const int count = number == SYS_mmap ? 6 : number == SYS_munmap ? 2 : 3;
    std::array<long, 6> words{};
    va_list arguments;
    va_start(arguments, number);
    for (int index = 0; index < count; ++index) words[index] = va_arg(arguments, long);
    va_end(arguments);
    return real_gate_(number, words[0], words[1], words[2], words[3], words[4], words[5]);
  }

  static inline sys::Gate real_gate_ = nullptr;
  static inline int allowed_ = 0;
  static inline int refused_ = 0;
};

constexpr PoolConfig kConfig{.space = {kTiB, kTiB}, .growth_unit = 64 * kKiB};

auto totals(const Pool& pool) {
  const PoolStats stats = pool.stats();
  return std::tuple(stats.total_bytes, stats.used_bytes, stats.held_bytes, stats.live_blocks,
                    stats.slabs, stats.peak_total_bytes, stats.peak_used_bytes);
}

// Grows every table several times. A call that fails must have changed nothing, and is repeated
// with mappings allowed. Returns the final layout.
std::vector<Address> exercise(RefuseMappings& mappings) {
  Pool pool(kConfig);
  const auto attempt = [&](auto call) {
    const auto before = totals(pool);
    if (call()) return;
    REQUIRE(mappings.refused() == 1);
    REQUIRE(totals(pool) == before);
    REQUIRE(pool.check() == nullptr);
    mappings.allow_all();
    REQUIRE(call());
  };

  for (std::uint32_t round = 0; round < 600; ++round) {
    const StreamId stream = round / 150;
    const Request request{.size = 4096, .alignment = 4096, .stream = stream};
    std::array<Block, 3> group;
    attempt([&] { return pool.allocate(request).has_value(); });
    attempt([&] { return pool.allocate_group(std::array{request, request, request}, group); });
    const Address a = group[0].range.start;
    const Address b = group[1].range.start;
    attempt([&] { return pool.record_use(a, {stream + 1, round}) == PoolOutcome::kDone; });
    attempt([&] { return pool.resize(b, 1024).has_value(); });
    attempt([&] { return pool.resize(b, 2048).has_value(); });
    attempt([&] { return pool.resize(a, 2048).has_value(); });
    const std::array keep{Range{a + 64, 64}, Range{a + 1024, 64}};
    attempt([&] { return pool.free_except(a, keep) == PoolOutcome::kDone; });
  }
  REQUIRE(pool.check() == nullptr);
  std::vector<Address> layout;
  pool.for_each_block([&](const Block& block) { layout.push_back(block.range.start); });
  return layout;
}

TEST_SUITE_BEGIN("pool");

TEST_CASE("each metadata mapping may fail, and the call that needed it changes nothing") {
  const std::vector<Address> undisturbed = [] {
    RefuseMappings never(-1);
    return exercise(never);
  }();
  for (int allowed = 0;; ++allowed) {
    CAPTURE(allowed);
    RefuseMappings mappings(allowed);
    REQUIRE(exercise(mappings) == undisturbed);
    if (mappings.refused() != 0) continue;
    CHECK(allowed > 15);
    break;
  }
}

TEST_CASE("freeing needs no metadata") {
  Pool pool(kConfig);
  std::vector<Address> blocks{pool.allocate({64}).value().range.start};
  REQUIRE(pool.record_use(blocks[0], {1, 1}) == PoolOutcome::kDone);
  const RefuseMappings mappings(0);
  while (const std::optional<Block> block = pool.allocate({64})) {
    blocks.push_back(block->range.start);
  }
  for (const std::size_t parity : {0, 1}) {
    for (std::size_t index = parity; index < blocks.size(); index += 2) {
      REQUIRE(pool.free(blocks[index]));
    }
  }
  pool.complete({1, 1});
  CHECK(pool.release_idle_slabs() == 64 * kKiB);
  CHECK(mappings.refused() == 1);
  CHECK(pool.check() == nullptr);
}

TEST_CASE("metadata does not grow under churn") {
  Pool pool(kConfig);
  std::mt19937 random(1);
  const Address long_lived = pool.allocate({64}).value().range.start;
  std::array<Address, 32> blocks{};
  std::size_t steady_bytes = 0;
  for (std::uint64_t step = 0; step < 30'000; ++step) {
    Address& block = blocks[random() % blocks.size()];
    pool.free(block);
    block = pool.allocate({random() % kMiB}).value().range.start;
    REQUIRE(pool.record_use(block, {1, step}) == PoolOutcome::kDone);
    REQUIRE(pool.record_use(long_lived, {2, step}) == PoolOutcome::kDone);
    if (step % 16 == 0) pool.complete({1, step});
    if (step == 3000) steady_bytes = pool.stats().metadata_bytes;
  }
  CHECK(pool.stats().metadata_bytes == steady_bytes);
  CHECK(pool.check() == nullptr);
}

TEST_SUITE_END();

}  // namespace
}  // namespace ebbtide
