#include "preload/memory/anonymous_pages.hpp"

#include <cstring>

#include "preload/budget/monitor.hpp"
#include "preload/memory/heap.hpp"

namespace ebbtide::preload::anonymous {
namespace {

MaskedBackend& backend() { return engine().masked_backend; }
Residency& residency() { return engine().residency; }

Range page_at(Address address) {
  return {round_down(address, engine().page_size()), engine().page_size()};
}

// Each live page has the heap's tag, which tells a child's own pages from those that it inherited.
constinit Heap::Tag* tags = nullptr;
Heap::Tag& tag_of(Range page) { return tags[(page.start - zone().start) / page.size]; }

class Pin {
 public:
  Pin(Range range, Access access) : request_{range, access} {
    require(residency().pin({&request_, 1}));
  }
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { residency().unpin({&request_, 1}); }

 private:
  PinRequest request_;
};

bool is_pinned(Range page) { return residency().is_dirty_if_pinned(page.start).has_value(); }

// To a trace, each live page is a block. Plans do not count them, since they follow no rhythm.
void trace(Range page, bool is_live) {
  Prediction& prediction = residency().prediction();
  if (!prediction.is_tracing()) return;
  const Locked locked(heap().lock());
  is_live ? prediction.allocated(page) : prediction.freed(page);
}

// Frees the page if it holds nothing but this part, unless a system call is using it.
bool release_if_only(Range part) {
  const Range page = page_at(part.start);
  if (table().any_in(Range::between(page.start, part.start), may_hold_data) ||
      table().any_in(Range::between(part.end(), page.end()), may_hold_data) || is_pinned(page)) {
    return false;
  }
  require(residency().zero(page));  // so that a split page is not read in order to join it
  {
    const WholePages whole(page);
    backend().set_touched(page.start, false);
  }
  require(residency().discard(page));
  trace(page, false);
  heap().remove_touched(page, tag_of(page));
  return true;
}

// The unused end of a page was open only for the sake of the mapping before it.
Range with_unused_rest(Range range) {
  const Range rest = Range::between(range.end(), round_up(range.end(), engine().page_size()));
  if (range.empty() || rest.empty()) return range;
  const Run next = table().at(rest.start);
  return {range.start,
          range.size + (next.kind == Mapping::kUnused ? next.range.overlap(rest).size : 0)};
}

// A freed block keeps its frames and subpages in place for the next owner, but a page of the zone
// must have nothing behind it until its first touch.
void discard_freed_blocks(Range range) {
  const std::size_t used = residency().occupancy().pages_ever() * engine().page_size();
  const Range freed = range.overlap({arena().start, used});
  if (!freed.empty()) require(residency().discard(freed));
}

void hand_over_untouched(Range range, Mapping kind) {
  if (range.empty()) return;
  const long result = backend().give_to_kernel(
      range, [&] { return sys::map_zeros_over(range, protection_of(kind)); });
  require(status_of(result, Failure::kMapping));
}

void hand_over_touched(Run run, Release release) {
  // A system call that has pinned the page would fail while the run is unmapped.
  const bool trims = !is_pinned(page_at(run.range.start));
  {
    const Pin pin(run.range, Access::kWrite);
    backend().hand_over(run, trims);
  }
  if (release == Release::kNow) release_if_only(run.range);
  budget_monitor().check_with_signals_blocked();
}

}  // namespace

bool open_zone() {
  const std::size_t page = engine().page_size(), largest = arena().size / 4;
  if (tags == nullptr)
    tags = static_cast<Heap::Tag*>(sys::map_private(largest / page * sizeof *tags));
  if (tags == nullptr) return false;
  for (std::size_t size = largest; zone().empty() && size >= kGiB; size /= 2) {
    // It has a spare page at each end, for the code that reads past a neighbouring block.
    const std::optional<Range> reserved = heap().reserve(size);
    if (!reserved) continue;
    const Range inner{reserved->start + page, size - 2 * page};
    discard_freed_blocks(inner);
    if (backend().open_zone(inner)) break;
    heap().unreserve(*reserved);
    break;
  }
  return !zone().empty();
}

void touch(Range range) {
  const std::size_t size = engine().page_size();
  for (Range page = page_at(range.start); page.start < range.end(); page.start += size) {
    if (table().is_touched(page.start)) continue;
    tag_of(page) = heap().add_touched(page);
    trace(page, true);
    require(residency().zero(page));
    backend().set_touched(page.start, true);
  }
}

void change_kind(Range range, Mapping kind) {
  if (range.empty()) return;
  std::optional<WholePages> whole;
  if (protection_of(kind) != sys::kReadWrite) whole.emplace(range);
  backend().set(range, kind);
}

void replace(Range range, Mapping kind) {
  if (kind == Mapping::kHole) range = with_unused_rest(range);
  const bool held_data = table().any_in(range, may_hold_data);
  table().for_each_touched(range, release_if_only);
  // The kind changes before the rest is cleared, so that no late write can stay in a hole.
  change_kind(range, kind);
  if (held_data) drop(range);
}

void drop(Range range) {
  table().for_each_touched(range, [](Range part) {
    if (!release_if_only(part)) require(residency().zero(part));
  });
}

void hand_over(Range range, Release release) {
  table().for_each_in(range, [&](Run run) {
    if (run.kind == Mapping::kUnused) change_kind(run.range, Mapping::kHole);
    if (!is_paged(run.kind)) return;
    Address done = run.range.start;
    table().for_each_touched(run.range, [&](Range part) {
      hand_over_untouched(Range::between(done, part.start), run.kind);
      hand_over_touched({part, run.kind}, release);
      done = part.end();
    });
    hand_over_untouched(Range::between(done, run.range.end()), run.kind);
  });
}

void move_contents(Range from, Address to) {
  const std::size_t step = sys::page_size();
  table().for_each_touched(from, [&](Range part) {
    const Range target{to + (part.start - from.start), part.size};
    {
      const Pin source(part, Access::kRead);
      std::optional<Pin> destination;
      for (std::size_t offset = 0; offset < part.size; offset += step) {
        if (is_all_zeros({part.start + offset, step})) continue;
        if (!destination && zone().contains(to)) {
          touch(target);
          destination.emplace(target, Access::kWrite);
        }
        std::memcpy(bytes_at(target.start + offset), bytes_at(part.start + offset), step);
      }
    }
    release_if_only(part);
    if (!zone().contains(to)) budget_monitor().check_with_signals_blocked();
  });
}

WholePages::WholePages(Range range) {
  backend().keep_whole(range);
  table().for_each_touched(range, [](Range part) { require(residency().join(part)); });
}

}  // namespace ebbtide::preload::anonymous
