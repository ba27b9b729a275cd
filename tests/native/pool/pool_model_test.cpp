// Random operations on the pool and on a model that works everything out by brute force.
#include <doctest/doctest.h>

#include <algorithm>
#include <array>
#include <map>
#include <random>
#include <set>
#include <tuple>
#include <vector>

#include "pool/pool.hpp"

namespace ebbtide {
namespace {

constexpr StreamId kStreams = 3;

// The model knows only the slabs and the live or held blocks. Whatever lies between them is free.
struct Model {
  struct BlockRecord {
    std::size_t size = 0;
    std::uint32_t tag = 0;
    bool live = true;
    std::map<StreamId, std::uint64_t> uses;
  };

  template <class Map, class SizeOf>
  static std::vector<Range> gaps(Range within, const Map& taken, SizeOf size_of) {
    std::vector<Range> found;
    Address cursor = within.start;
    for (auto at = taken.lower_bound(cursor); at != taken.end() && at->first < within.end(); ++at) {
      if (at->first > cursor) found.push_back(Range::between(cursor, at->first));
      cursor = at->first + size_of(at->second);
    }
    if (cursor < within.end()) found.push_back(Range::between(cursor, within.end()));
    return found;
  }

  std::vector<Range> free_in(Range slab) const {
    return gaps(slab, records, [](const BlockRecord& record) { return record.size; });
  }
  std::vector<Range> outside_slabs() const {
    return gaps(config.space, slabs, [](const Extent& slab) { return slab.range.size; });
  }
  const Extent& slab_of(Address address) const {
    return std::prev(slabs.upper_bound(address))->second;
  }

  // Best fit, but past the eight smallest candidates only a range that fits at any offset counts.
  static std::optional<Range> choose(std::vector<Range> ranges, std::size_t size,
                                     std::size_t alignment) {
    std::erase_if(ranges, [&](Range range) { return range.size < size; });
    std::ranges::sort(ranges, {}, [](Range range) { return std::pair(range.size, range.start); });
    for (std::size_t rank = 0; rank < ranges.size(); ++rank) {
      const Range range = ranges[rank];
      const bool fits = round_up(range.start, alignment) + size <= range.end();
      if (fits && (rank < 8 || range.size >= size + alignment - 64)) return range;
    }
    return std::nullopt;
  }

  std::optional<Range> search(const Request& request, Region region) const {
    std::vector<Range> ranges;
    for (const auto& [start, slab] : slabs) {
      if (slab.region != region || slab.stream != request.stream) continue;
      for (const Range range : free_in(slab.range)) ranges.push_back(range);
    }
    return choose(ranges, request.size, request.alignment);
  }

  std::optional<Range> grow(const Request& request) {
    const std::size_t unit = config.growth_unit;
    const std::size_t whole = unit == 0 ? request.size : (request.size + unit - 1) / unit * unit;
    if (!choose(outside_slabs(), request.size, request.alignment)) return std::nullopt;
    for (const std::size_t size : {whole, request.size}) {
      const std::optional<Range> room = choose(outside_slabs(), size, request.alignment);
      if (!room) continue;
      const Range slab = unit == 0 ? *room : Range{round_up(room->start, request.alignment), size};
      slabs[slab.start] = {slab, request.region, request.stream};
      return slab;
    }
    return std::nullopt;
  }

  // `request.size` is already rounded.
  std::optional<Address> place(const Request& request) {
    std::optional<Range> room = search(request, request.region);
    if (!room) {
      poll();
      room = search(request, request.region);
    }
    if (!room) room = grow(request);
    if (!room) {
      std::erase_if(slabs, [&](const auto& entry) {
        const auto first = records.lower_bound(entry.first);
        const bool idle = first == records.end() || first->first >= entry.second.range.end();
        return idle && drained(entry.second.stream);
      });
      room = grow(request);
    }
    const bool common = request.region == Region::kCommon;
    if (!room) room = search(request, common ? Region::kPersistent : Region::kCommon);
    if (!room) return std::nullopt;
    return round_up(room->start, request.alignment);
  }

  void hold_if_used(Range range, const BlockRecord& from) {
    if (range.empty() || from.uses.empty()) return;
    records[range.start] = {range.size, from.tag, false, from.uses};
  }

  void end_uses(StreamPoint point, std::optional<StreamId> waiter = std::nullopt) {
    for (auto at = records.begin(); at != records.end();) {
      BlockRecord& record = at->second;
      const auto use = record.uses.find(point.stream);
      if (use != record.uses.end() && use->second <= point.ticket &&
          (!waiter || slab_of(at->first).stream == waiter)) {
        record.uses.erase(use);
      }
      const bool ends = !record.live && record.uses.empty();
      if (ends) released.emplace(at->first, record.size);
      at = ends ? records.erase(at) : std::next(at);
    }
  }

  void poll() {
    for (StreamId stream = 0; stream < kStreams; ++stream) end_uses({stream, reached[stream]});
  }
  bool drained(StreamId stream) const { return reached[stream] % 2 == 0; }

  PoolConfig config;
  std::map<Address, Extent> slabs;
  std::map<Address, BlockRecord> records;
  std::array<std::uint64_t, kStreams> reached{};
  std::multiset<std::pair<Address, std::size_t>> released;
};

class Trial final : PoolOwner {
 public:
  Trial(PoolConfig config, StreamId streams, std::size_t largest, unsigned seed)
      : pool_(with_owner(config, this)), streams_(streams), largest_(largest), random_(seed) {
    model_.config = config;
  }

  void run(int steps) {
    for (int step = 0; step < steps; ++step) {
      CAPTURE(step);
      const bool filling = step / 300 % 2 == 0;
      const std::size_t roll = below(100);
      if (live_.empty() || roll < (filling ? 50U : 15U)) {
        below(8) == 0 ? allocate_group() : allocate();
      } else if (roll < 70) {
        free(any_live());
      } else if (roll < 77) {
        resize(any_live());
      } else if (roll < 81) {
        free_except(any_live());
      } else if (roll < 92) {
        record_use(any_live());
      } else {
        advance_a_stream();
      }
      compare();
    }
  }

 private:
  static PoolConfig with_owner(PoolConfig config, PoolOwner* owner) {
    config.owner = owner;
    return config;
  }

  bool completed(StreamPoint point) override {
    return point.ticket <= model_.reached[point.stream];
  }
  bool drained(StreamId stream) override { return model_.drained(stream); }
  void released(const Block& block) override {
    released_.emplace(block.range.start, block.range.size);
  }

  std::size_t below(std::size_t limit) { return random_() % limit; }
  Address any_live() { return live_[below(live_.size())]; }
  std::size_t any_size() { return below((largest_ >> below(6)) + 1); }
  std::size_t rounded(std::size_t size) const {
    return round_up(std::max<std::size_t>(size, 1), pool_.granule());
  }

  Request any_request() {
    return {any_size(), below(5) == 0 ? std::size_t{1} << below(15) : 64,
            static_cast<std::uint32_t>(random_()),
            below(4) == 0 ? Region::kPersistent : Region::kCommon,
            static_cast<StreamId>(below(streams_))};
  }

  void allocate() {
    Request request = any_request();
    const std::optional<Block> block = pool_.allocate(request);
    request.size = rounded(request.size);
    const std::optional<Address> expected = model_.place(request);
    REQUIRE(block.has_value() == expected.has_value());
    if (!block) return;
    REQUIRE(block->range.start == *expected);
    model_.records[*expected] = {request.size, request.tag, true, {}};
  }

  void allocate_group() {
    std::vector<Request> members(1 + below(4), any_request());
    std::vector<std::size_t> offsets;
    Request whole = members[0];
    whole.size = 0;
    for (Request& member : members) {
      member.size = any_size();
      member.alignment = std::min(member.alignment, std::size_t{1} << below(15));
      offsets.push_back(round_up(whole.size, member.alignment));
      whole.size = offsets.back() + rounded(member.size);
      whole.alignment =
          offsets.size() == 1 ? member.alignment : std::max(whole.alignment, member.alignment);
    }
    offsets.push_back(whole.size);

    std::vector<Block> blocks(members.size());
    const std::optional<Address> expected = model_.place(whole);
    REQUIRE(pool_.allocate_group(members, blocks) == expected.has_value());
    for (std::size_t index = 0; expected && index < members.size(); ++index) {
      REQUIRE(blocks[index].range.start == *expected + offsets[index]);
      model_.records[*expected + offsets[index]] = {
          offsets[index + 1] - offsets[index], members[index].tag, true, {}};
    }
  }

  void free(Address start) {
    const Model::BlockRecord old = model_.records.extract(start).mapped();
    const Block block = pool_.free(start).value();
    REQUIRE(block.range.size == old.size);
    REQUIRE(block.has_pending_uses == !old.uses.empty());
    REQUIRE_FALSE(pool_.free(start));
    model_.hold_if_used(block.range, old);
  }

  void resize(Address start) {
    const std::size_t size = any_size();
    const auto above = model_.records.upper_bound(start);
    const Address limit = std::min(model_.slab_of(start).range.end(),
                                   above == model_.records.end() ? SIZE_MAX : above->first);
    const Address end = start + rounded(size);
    REQUIRE(pool_.resize(start, size).has_value() == (end <= limit));
    if (end > limit) return;
    Model::BlockRecord& record = model_.records[start];
    model_.hold_if_used(Range::between(end, start + record.size), record);
    record.size = end - start;
  }

  void free_except(Address start) {
    const Model::BlockRecord old = model_.records.extract(start).mapped();
    std::vector<Range> keep;
    Range rest{start, old.size};
    for (std::size_t ranges_left = below(4); ranges_left > 0 && !rest.empty(); --ranges_left) {
      const Address low = rest.start + round_down(below(rest.size), pool_.granule());
      keep.push_back({low, 1 + below(rest.end() - low)});
      model_.hold_if_used(Range::between(rest.start, low), old);
      model_.records[low] = {rounded(keep.back().size), old.tag, true, old.uses};
      rest = Range::between(low + rounded(keep.back().size), rest.end());
    }
    model_.hold_if_used(rest, old);
    REQUIRE(pool_.free_except(start, keep) == PoolOutcome::kDone);
  }

  StreamPoint any_point() {
    const auto stream = static_cast<StreamId>(below(kStreams));
    return {stream, model_.reached[stream] + below(5)};
  }

  void record_use(Address start) {
    const StreamPoint until = any_point();
    REQUIRE(pool_.record_use(start, until) == PoolOutcome::kDone);
    std::uint64_t& ticket = model_.records[start].uses[until.stream];
    ticket = std::max(ticket, until.ticket);
  }

  void advance_a_stream() {
    const StreamPoint point = any_point();
    switch (below(5)) {
      case 0: pool_.poll(); return model_.poll();
      case 1: pool_.complete(point); return model_.end_uses(point);
      case 2: {
        const auto waiter = static_cast<StreamId>(below(streams_));
        pool_.order_after(waiter, point);
        return model_.end_uses(point, waiter);
      }
      default: ++model_.reached[point.stream];
    }
  }

  void compare() {
    if (const char* broken = pool_.check()) FAIL(doctest::String(broken));
    REQUIRE(released_ == model_.released);
    released_.clear();
    model_.released.clear();
    compare_blocks();
    compare_free_ranges();
  }

  void compare_blocks() {
    using Row = std::tuple<Address, std::size_t, std::uint32_t, bool>;
    std::vector<Row> actual;
    pool_.for_each_block([&](const Block& block) {
      actual.emplace_back(block.range.start, block.range.size, block.tag, block.has_pending_uses);
    });
    std::vector<Row> expected;
    std::size_t used = 0;
    std::size_t held = 0;
    live_.clear();
    for (const auto& [start, record] : model_.records) {
      (record.live ? used : held) += record.size;
      if (!record.live) continue;
      expected.emplace_back(start, record.size, record.tag, !record.uses.empty());
      live_.push_back(start);
    }
    peak_used_ = std::max(peak_used_, used);
    REQUIRE(actual == expected);
    REQUIRE(pool_.stats().used_bytes == used);
    REQUIRE(pool_.stats().held_bytes == held);
    REQUIRE(pool_.stats().peak_used_bytes == peak_used_);
  }

  void compare_free_ranges() const {
    using Row = std::tuple<Address, std::size_t, Region, StreamId>;
    std::vector<Row> actual;
    pool_.for_each_free_range([&](const Extent& extent) {
      actual.emplace_back(extent.range.start, extent.range.size, extent.region, extent.stream);
    });
    std::vector<Row> expected;
    for (const auto& [start, slab] : model_.slabs) {
      for (const Range range : model_.free_in(slab.range)) {
        expected.emplace_back(range.start, range.size, slab.region, slab.stream);
      }
    }
    REQUIRE(actual == expected);
  }

  Pool pool_;
  Model model_;
  StreamId streams_;
  std::size_t largest_;
  std::mt19937_64 random_;
  std::vector<Address> live_;
  std::multiset<std::pair<Address, std::size_t>> released_;
  std::size_t peak_used_ = 0;
};

void run_trials(const PoolConfig& config, StreamId streams, std::size_t largest) {
  for (const unsigned seed : {1U, 2U}) {
    CAPTURE(seed);
    Trial(config, streams, largest, seed).run(1200);
  }
}

TEST_SUITE_BEGIN("pool");

TEST_CASE("matches the model in one huge slab") { run_trials({.space = {kTiB, kTiB}}, 1, kGiB); }

TEST_CASE("matches the model when many holes are the same size") {
  run_trials({.space = {0, kMiB}}, 1, 256);
}

TEST_CASE("matches the model when streams compete for too little space") {
  run_trials({.space = {512, 300 * kKiB}, .growth_unit = 12 * kKiB, .granule = 512}, kStreams,
             24 * kKiB);
}

TEST_CASE("a crowded bin stays ordered and balanced") {
  constexpr std::size_t kHoles = 4000;
  Pool pool({.space = {0, kGiB}});
  std::vector<Address> blocks;
  for (std::size_t count = 0; count < kHoles; ++count) {
    blocks.push_back(pool.allocate({64}).value().range.start);
    blocks.push_back(pool.allocate({64}).value().range.start);
  }
  std::ranges::shuffle(blocks, std::mt19937(1));
  const auto free_half = [&](Address offset) {
    for (std::size_t index = 0; index < blocks.size(); ++index) {
      if (blocks[index] % 128 == offset) REQUIRE(pool.free(blocks[index]));
      if (index % 200 == 0) REQUIRE(pool.check() == nullptr);
    }
  };
  free_half(0);
  for (std::size_t hole = 0; hole < kHoles; ++hole) {
    REQUIRE(pool.allocate({64}).value().range.start == 128 * hole);
  }
  free_half(0);
  free_half(64);
  CHECK(pool.allocate({kGiB}));
}

TEST_SUITE_END();

}  // namespace
}  // namespace ebbtide
