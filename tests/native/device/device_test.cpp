// The device core on the host, with real threads for its streams.
#include "device/device.hpp"

#include <doctest/doctest.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdio>
#include <cstring>
#include <functional>
#include <future>
#include <random>
#include <thread>

#include "backend/host/host_driver.hpp"
#include "device/plain_heap.hpp"

namespace ebbtide {
namespace {

constexpr std::size_t kPage = 16 * kKiB;

bool is_filled(Range range, int value) {
  return std::all_of(bytes_at(range.start), bytes_at(range.end()),
                     [&](std::byte each) { return each == static_cast<std::byte>(value); });
}

// A host device on which any touch outside a pin is fatal.
struct Host {
  explicit Host(std::size_t budget_pages = 16,
                std::unique_ptr<Driver> driver = std::make_unique<HostDriver>())
      : device(std::move(driver)) {
    const std::string path = "/proc/self/fd/" + std::to_string(fileno(spill));
    REQUIRE(device
                .open({.budget = budget_pages * kPage,
                       .page_size = kPage,
                       .host_cache_bytes = 8 * kPage,
                       .spill_bytes = 1024 * kPage,
                       .spill_path = path.c_str(),
                       .growth_unit = 8 * kPage,
                       .parks_unpinned = true})
                .ok());
  }
  ~Host() { std::fclose(spill); }

  DeviceStats stats() {
    DeviceStats stats{};
    REQUIRE(device.stats(stats).ok());
    return stats;
  }

  std::FILE* spill = std::tmpfile();
  Device device;
};

class Worker {
 public:
  explicit Worker(Device& device) : device_(device) {
    CHECK(device.import_stream(address_of(&progress_), id).ok());
  }
  ~Worker() {
    add(nullptr);
    thread_.join();
    CHECK(device_.close_stream(id).ok());
  }

  void add(std::function<void()> task) {
    const std::lock_guard locked(lock_);
    if (task) progress_.add_task();
    tasks_.push_back(std::move(task));
    added_.notify_one();
  }

  StreamId id = kNoStream;

 private:
  void run() {
    while (true) {
      std::unique_lock locked(lock_);
      added_.wait(locked, [&] { return !tasks_.empty(); });
      const std::function<void()> task = std::move(tasks_.front());
      tasks_.pop_front();
      locked.unlock();
      if (!task) return;
      task();
      progress_.finish_task();
    }
  }

  Device& device_;
  HostQueue progress_;
  std::mutex lock_;
  std::condition_variable added_;
  std::deque<std::function<void()>> tasks_;
  std::thread thread_{[this] { run(); }};
};

template <class Body>
void on_threads(int count, Body body) {
  std::vector<std::jthread> threads;
  for (int index = 0; index < count; ++index) threads.emplace_back(body, index);
}

// Every touch is queued on the thread's stream, and its pin is left to the stream.
void run_operators(Device& device, int seed, std::atomic<int>& wrong) {
  Worker worker(device);
  std::mt19937 random(seed);
  std::vector<std::pair<Range, int>> live;
  const auto launch = [&](Range range, Access access, std::function<void()> kernel) {
    const PinRequest request{range, access};
    StreamPoint point;
    if (!device.pin({&request, 1}).ok()) return void(++wrong);
    worker.add(std::move(kernel));
    wrong +=
        !(random() % 2 ? device.record(worker.id, point) : device.record_lazily(worker.id, point))
             .ok();
    device.unpin_after({&request, 1}, point);
  };
  for (int step = 0; step < 600; ++step) {
    if (live.size() < 12) {
      Block block;
      wrong +=
          !device.allocate({.size = 1 + random() % (2 * kPage), .stream = worker.id}, block).ok();
      const int value = static_cast<int>(random() % 256);
      live.emplace_back(block.range, value);
      launch(block.range, Access::kWrite,
             [=] { std::memset(bytes_at(block.range.start), value, block.range.size); });
    }
    std::swap(live[random() % live.size()], live.back());
    const Range range = live.back().first;
    const int value = live.back().second;
    std::size_t released = 0;
    switch (random() % 8) {
      case 0: wrong += !device.offload(range).ok(); break;
      case 1: wrong += !device.prefetch(range).ok(); break;
      case 2: wrong += !device.trim(released).ok(); break;
      default: launch(range, Access::kRead, [=, &wrong] { wrong += !is_filled(range, value); });
    }
    if (random() % 3 == 0) {
      wrong += !device.free(range.start).ok();
      live.pop_back();
    }
  }
  for (const auto& each : live) wrong += !device.free(each.first.start).ok();
}

TEST_SUITE_BEGIN("device");

TEST_CASE_FIXTURE(Host, "threads and their streams share a budget") {
  std::atomic<int> wrong{0};
  on_threads(4, [&](int seed) { run_operators(device, seed, wrong); });
  CHECK(wrong == 0);
  CHECK(device.check() == nullptr);
  CHECK(stats().spill_read_bytes > 0);
  CHECK(stats().peak_frame_bytes <= device.budget());
  CHECK(stats().residency.pinned_bytes == 0);
  CHECK(stats().pool.used_bytes + stats().pool.held_bytes == 0);
}

TEST_CASE_FIXTURE(Host, "threads adopt, change and write back their own memory") {
  std::atomic<int> wrong{0};
  on_threads(4, [&](int seed) {
    std::vector<std::byte> backing(3 * kPage - seed);
    for (int value = 1; value < 100; ++value) {
      Block block;
      wrong += !device.adopt(backing.data(), backing.size(), block).ok();
      const PinRequest request{{block.range.start, backing.size()}, Access::kWrite};
      wrong += !device.prefetch(request.range).ok() || !device.pin({&request, 1}).ok();
      wrong += !is_filled(request.range, value - 1);
      std::memset(bytes_at(block.range.start), value, backing.size());
      device.unpin({&request, 1});
      if (value % 2 == 0) wrong += !device.offload(request.range).ok();
      if (value % 5 == 0) wrong += !device.prefetch(request.range).ok();
      wrong += !device.free_adopted(block.range).ok();
      wrong += !is_filled({address_of(backing.data()), backing.size()}, value);
    }
  });
  CHECK(wrong == 0);
  CHECK(device.check() == nullptr);
}

TEST_CASE_FIXTURE(Host, "threads share pages between small adopted blocks and groups") {
  std::atomic<int> wrong{0};
  on_threads(4, [&](int seed) {
    std::mt19937 random(seed);
    std::vector<std::byte> small(100 + seed), long_member(kPage + 5), short_member(300);
    const std::array<Range, 3> memories{
        Range{address_of(small.data()), small.size()},
        Range{address_of(long_member.data()), long_member.size()},
        Range{address_of(short_member.data()), short_member.size()}};
    std::array<Block, 3> blocks;
    for (int value = 1; value < 200; ++value) {
      wrong += !device.adopt(small.data(), small.size(), blocks[0]).ok();
      wrong += !device.adopt_group(std::span(memories).last(2), std::span(blocks).last(2)).ok();
      for (std::size_t index = 0; index < blocks.size(); ++index) {
        const PinRequest request{{blocks[index].range.start, memories[index].size}, Access::kWrite};
        if (random() % 3 == 0) wrong += !device.load(request.range).ok();
        wrong += !device.pin({&request, 1}).ok() || !is_filled(request.range, value - 1);
        std::memset(bytes_at(request.range.start), value, request.range.size);
        device.unpin({&request, 1});
        if (random() % 3 == 0) wrong += !device.offload(request.range).ok();
        if (random() % 3 == 0) wrong += !device.prefetch(request.range).ok();
      }
      for (std::size_t index = 0; index < blocks.size(); ++index) {
        wrong += !device.free_adopted(blocks[index].range).ok();
        wrong += !is_filled(memories[index], value);
      }
    }
  });
  CHECK(wrong == 0);
  CHECK(device.check() == nullptr);
  CHECK(stats().pool.live_blocks + stats().pool.used_bytes == 0);
}

TEST_CASE_FIXTURE(Host, "a freed block keeps its frames until every stream has passed") {
  HostQueue own, other;
  StreamPoint own_point, other_point;
  REQUIRE(device.import_stream(address_of(&own), own_point.stream).ok());
  REQUIRE(device.import_stream(address_of(&other), other_point.stream).ok());
  Block block, whole;
  REQUIRE(device.allocate({.size = kPage, .stream = own_point.stream}, block).ok());
  const PinRequest request{block.range, Access::kWrite};
  REQUIRE(device.pin({&request, 1}).ok());
  CHECK(device.allocate({.size = device.budget()}, whole).refusal == Refusal::kOverBudget);

  own.add_task();
  other.add_task();
  REQUIRE(device.record_lazily(own_point.stream, own_point).ok());
  REQUIRE(device.record_lazily(other_point.stream, other_point).ok());
  REQUIRE(device.record_use(block.range.start, other_point).ok());
  REQUIRE(device.extend_pin({&request, 1}, other_point).ok());
  device.unpin_after({&request, 1}, own_point);
  REQUIRE(device.free(block.range.start).ok());
  CHECK(device.free(block.range.start).refusal == Refusal::kUnknownBlock);

  REQUIRE(device.allocate({.size = device.budget()}, whole).ok());
  const PinRequest everything{whole.range, Access::kWrite};
  for (HostQueue* queue : {&own, &other}) {
    CHECK(device.pin({&everything, 1}, WaitMode::kTry).refusal == Refusal::kWouldWait);
    CHECK(stats().pool.held_bytes == kPage);
    queue->finish_task();
  }
  CHECK(device.pin({&everything, 1}, WaitMode::kTry).ok());
  CHECK(stats().pool.held_bytes == 0);
  device.close();
}

TEST_CASE("a budget that cannot be met leaves another thread's request alone") {
  // Each wait for a stream fails, when the test says so.
  struct FailingDriver : HostDriver {
    Status wait(NativeEvent event) override {
      const std::size_t index = waits++;
      if (index >= may_fail.size()) return HostDriver::wait(event);
      may_fail[index].wait(false);
      return {Failure::kMapping, EIO};
    }
    std::atomic<std::size_t> waits{0};
    std::array<std::atomic<bool>, 2> may_fail{};
  };
  auto owner = std::make_unique<FailingDriver>();
  FailingDriver& driver = *owner;
  HostQueue queue;
  Host host(16, std::move(owner));
  Device& device = host.device;
  StreamPoint point;
  Block block;
  REQUIRE(device.import_stream(address_of(&queue), point.stream).ok());
  REQUIRE(device.allocate({.size = 10 * kPage}, block).ok());
  const PinRequest request{block.range, Access::kWrite};
  REQUIRE(device.pin({&request, 1}).ok());
  queue.add_task();
  REQUIRE(device.record(point.stream, point).ok());
  device.unpin_after({&request, 1}, point);

  std::vector<std::future<Outcome>> calls;
  const auto start_lowering = [&](std::size_t pages) {
    calls.push_back(
        std::async(std::launch::async, [&, pages] { return device.set_budget(pages * kPage); }));
    while (driver.waits < calls.size()) std::this_thread::yield();
  };
  const auto fail = [&](std::size_t index) {
    driver.may_fail[index] = true;
    driver.may_fail[index].notify_all();
    CHECK(!calls[index].get().ok());
  };

  start_lowering(4);
  SUBCASE("which succeeded") {
    CHECK(device.set_budget(12 * kPage).ok());
    fail(0);
    CHECK(device.budget() == 12 * kPage);
  }
  SUBCASE("which fails later") {
    start_lowering(6);
    fail(0);
    CHECK(device.budget() == 6 * kPage);
    fail(1);
    CHECK(device.budget() == 16 * kPage);
  }
  SUBCASE("which failed earlier") {
    start_lowering(6);
    fail(1);
    CHECK(device.budget() == 4 * kPage);
    fail(0);
    CHECK(device.budget() == 16 * kPage);
  }
  queue.finish_task();
  device.close();
}

TEST_CASE("closing ends other threads' calls and leaves their pinned pages") {
  for (int round = 0; round < 20; ++round) {
    Host host;
    std::atomic<int> wrong{0}, steps{0};
    on_threads(4, [&](int value) {
      if (value == 0) {
        while (steps < 5 * round) std::this_thread::yield();
        return host.device.close();
      }
      Block block;
      Outcome outcome = host.device.allocate({.size = 4 * kPage}, block);
      const PinRequest request{block.range, Access::kWrite};
      while (outcome.ok() && (outcome = host.device.pin({&request, 1})).ok()) {
        std::memset(bytes_at(block.range.start), value, block.range.size);
        ++steps;
        wrong += !is_filled(block.range, value);
        host.device.unpin({&request, 1});
        outcome = host.device.offload(block.range);
      }
      wrong += outcome.refusal != Refusal::kClosed;
    });
    CHECK(wrong == 0);
  }
}

TEST_CASE("the plain heap serves threads with blocks of every size") {
  PlainHeap heap;
  std::atomic<int> wrong{0};
  on_threads(3, [&](int seed) {
    std::mt19937 random(seed);
    for (int step = 0; step < 50; ++step) {
      heap.count_scopes(1);
      const std::size_t size = 1 + random() % (128 * kKiB), later = 1 + random() % (128 * kKiB);
      void* block = heap.allocate_zeros(size, 1);
      wrong += !is_filled({address_of(block), size}, 0);
      std::memset(block, seed + 1, size);
      block = heap.reallocate(block, later);
      heap.count_scopes(-1);
      wrong += !is_filled({address_of(block), std::min(size, later)}, seed + 1);
      heap.free(block);
    }
  });
  CHECK(wrong == 0);
  CHECK(heap.allocate_zeros(SIZE_MAX, 2) == nullptr);
}

TEST_SUITE_END();

}  // namespace
}  // namespace ebbtide
