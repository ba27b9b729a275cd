// What the program has mapped at each address of the *zone*: the part of the arena that holds its
// anonymous mappings.
//
// A change needs both the regions lock and the mask lock (masked_backend.hpp), so a holder of
// either may read. Anybody else reads through read(). All of it is signal-safe.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>

#include "platform/mapped_array.hpp"

namespace ebbtide::preload {

enum class Mapping : std::uint8_t {
  kUnused,    // Nothing was ever mapped here, so a program cannot expect a touch to crash.
  kHole,      // It has been unmapped.
  kReserved,  // It has PROT_NONE, and holds only zeros.
  kNoAccess,
  kReadOnly,
  kReadWrite,
  kKernel,  // A stack, code, a file or shared memory. The kernel looks after it.
};

constexpr bool is_mapped(Mapping kind) { return kind >= Mapping::kReserved; }
constexpr bool is_paged(Mapping kind) { return is_mapped(kind) && kind != Mapping::kKernel; }
constexpr bool may_hold_data(Mapping kind) { return is_paged(kind) && kind != Mapping::kReserved; }
constexpr bool is_readable(Mapping kind) {
  return kind == Mapping::kReadOnly || kind == Mapping::kReadWrite;
}
// The most that the engine may allow there.
constexpr int protection_of(Mapping kind) {
  if (kind == Mapping::kReadOnly) return PROT_READ;
  return kind == Mapping::kReadWrite || kind == Mapping::kUnused ? sys::kReadWrite : PROT_NONE;
}

// Base pages of one kind.
struct Run {
  Range range;
  Mapping kind;
};

// It takes a word for each run, however long, and a bit for each page that is *touched*. Only those
// are live to the engine. The others hold zeros.
class MappingTable {
 public:
  class Change;

  [[nodiscard]] bool open(Range zone, std::size_t page_size);

  // It is empty until open(), and needs no lock.
  Range zone() const {
    const std::size_t size = zone_size_.load(std::memory_order_acquire);
    return {zone_start_.load(std::memory_order_relaxed), size};
  }
  std::size_t unmapped_bytes() const { return zone().size - mapped_bytes_; }
  std::uint64_t version() const { return version_.load(std::memory_order_acquire); }

  // Returns what `query()` does at a moment with no change under way. It may run more than once.
  template <class Query>
  auto read(const Query& query) const;

  // The whole of the run that holds this address. Ranges here and below lie within the zone.
  Run at(Address address) const;
  // Visits each run, cut down to the range. `visit` may change the table.
  template <class Visit>
  void for_each_in(Range range, const Visit& visit) const {
    while (!range.empty()) {
      const Run run = at(range.start);
      const Range part = run.range.overlap(range);
      visit(Run{part, run.kind});
      range = Range::between(part.end(), range.end());
    }
  }
  template <class Test>
  bool any_in(Range range, const Test& test) const {
    bool found = false;
    for_each_in(range, [&](Run run) { found = found || test(run.kind); });
    return found;
  }
  // The lowest aligned range of this size that starts at `lowest` or above, and has no mapping.
  Range find_unmapped(Address lowest, std::size_t size, std::size_t alignment) const;

  bool is_touched(Address address) const {
    const std::size_t page = page_at(address);
    return (touched_[page / 64].load(std::memory_order_relaxed) >> (page % 64) & 1) != 0;
  }
  // Visits the part of the range in each touched page. `visit` may change the table.
  template <class Visit>
  void for_each_touched(Range range, const Visit& visit) const;

  // These two need a Change. The first returns false if the table is full.
  [[nodiscard]] bool set(Range range, Mapping kind);
  void set_touched(Address address, bool is_touched);

 private:
  // A run's start, with its kind in the low bits. It ends where the next one starts.
  using Entry = std::uintptr_t;
  static constexpr Entry kKindBits = 7;

  Entry entry(std::size_t index) const { return entries_[index].load(std::memory_order_relaxed); }
  Run run(std::size_t index) const;
  std::size_t index_at(Address address) const;
  void move_entries(std::size_t from, std::size_t to);
  std::size_t page_at(Address address) const { return (address - zone().start) >> shift_; }

  std::atomic<Address> zone_start_{0};
  std::atomic<std::size_t> zone_size_{0};
  int shift_ = 0;
  std::atomic<std::uint64_t> version_{0};  // odd during a change
  MappedArray<std::atomic<Entry>> entries_;
  std::atomic<std::size_t> count_{0};
  std::size_t mapped_bytes_ = 0;
  MappedArray<std::atomic<std::uint64_t>> touched_;
};

// Holds up read() for a scope. Signals must be blocked.
class MappingTable::Change {
 public:
  explicit Change(MappingTable& table) : table_(table) { ++table_.version_; }
  Change(const Change&) = delete;
  Change& operator=(const Change&) = delete;
  ~Change() { ++table_.version_; }

 private:
  MappingTable& table_;
};

template <class Query>
auto MappingTable::read(const Query& query) const {
  while (true) {
    const std::uint64_t before = version();
    if (before % 2 != 0) {
      sys::sleep(sys::kMillisecond / 100);
      continue;
    }
    const auto result = query();
    std::atomic_thread_fence(std::memory_order_acquire);
    if (version() == before) return result;
  }
}

template <class Visit>
void MappingTable::for_each_touched(Range range, const Visit& visit) const {
  if (range.empty()) return;
  const std::size_t last = page_at(range.end() - 1);
  for (std::size_t page = page_at(range.start); page <= last;) {
    const std::uint64_t bits = touched_[page / 64].load(std::memory_order_relaxed) >> (page % 64);
    if ((bits & 1) != 0) {
      visit(range.overlap({zone().start + (page << shift_), std::size_t{1} << shift_}));
      ++page;
    } else {
      page += bits != 0 ? std::countr_zero(bits) : 64 - page % 64;
    }
  }
}

}  // namespace ebbtide::preload
