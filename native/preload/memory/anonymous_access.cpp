#include "preload/memory/anonymous_access.hpp"

#include <utility>

#include "preload/engine/paged_stack.hpp"
#include "preload/memory/anonymous_pages.hpp"

namespace ebbtide::preload::anonymous {
namespace {

Range base_pages_under(Range range) {
  const Range inside = zone().overlap({range.start, std::min(range.size, zone().size)});
  if (inside.empty()) return {};
  return Range::between(round_down(inside.start, sys::page_size()),
                        round_up(inside.end(), sys::page_size()));
}

std::size_t live_bytes_in(Range range) {
  std::size_t bytes = 0;
  table().for_each_touched(range, [&](Range part) { bytes += part.size; });
  return bytes;
}

Fault classify(Address address, std::optional<Access> access) {
  const Mapping kind = table().at(address).kind;
  if (kind == Mapping::kKernel) return Fault::kInKernelsMapping;
  // The unused part of a live page goes with it, for the code that reads past a mapping's end.
  if (kind == Mapping::kUnused && table().is_touched(address)) return Fault::kPaged;
  if (!is_mapped(kind)) return Fault::kUnmapped;
  const bool is_allowed =
      access == Access::kWrite ? kind == Mapping::kReadWrite : is_readable(kind);
  return is_allowed ? Fault::kPaged : Fault::kProtected;
}

// The interrupted thread may hold the pool lock, for which the holder of this one may be waiting.
bool try_to_lock_regions() {
  constexpr int kMaxMilliseconds = 200;
  for (int waited = 0; waited < kMaxMilliseconds; ++waited) {
    if (regions().lock().try_lock()) return true;
    sys::sleep(sys::kMillisecond);
  }
  return false;
}

}  // namespace

Fault examine_fault(Address address, std::optional<Access> access) {
  const auto [seen, is_touched] = table().read(
      [&] { return std::pair(classify(address, access), table().is_touched(address)); });
  if (seen != Fault::kPaged || is_touched) return seen;
  const Locked locked(regions().lock());
  const Fault fault = classify(address, access);
  if (fault == Fault::kPaged) touch({address, 1});
  return fault;
}

bool fault_repeats(Address address) {
  static thread_local constinit std::pair<Address, std::uint64_t> last{};
  const std::pair now(address, table().read([] { return table().version(); }));
  return std::exchange(last, now) == now;
}

// Nothing tells where such a stack ends, so it is handed over a stretch at a time as it grows.
void keep_stack(Address pointer) {
  constexpr std::size_t kBelow = 1 * kMiB, kAbove = 64 * kKiB;
  if (!is_paged_stack(pointer) || !engine().fork_mark.is_set() || !try_to_lock_regions()) return;
  const Locked locked(regions().lock(), std::adopt_lock);
  Run run = table().at(pointer);
  if (run.kind == Mapping::kKernel && run.range.start != zone().start) {
    run = table().at(run.range.start - 1);
  }
  if (run.kind != Mapping::kReadWrite) return;
  hand_over(base_pages_under(run.range.overlap({pointer - kBelow, kBelow + kAbove})),
            Release::kLater);
}

Range prepare_to_pin(Range range) {
  const Range pages = base_pages_under(range);
  const auto [end, is_live] = table().read([&] {
    std::pair found(range.start, true);
    table().for_each_in(pages, [&](Run run) {
      if (!is_readable(run.kind)) return;
      found = {run.range.end(), found.second && live_bytes_in(run.range) == run.range.size};
    });
    return found;
  });
  if (!is_live) {
    const ZoneLock locked;
    table().for_each_in(pages, [](Run run) {
      if (is_readable(run.kind)) touch(run.range);
    });
  }
  return {range.start, std::min(range.size, end - range.start)};
}

void keep_in_memory(Range range) {
  const ZoneLock locked;
  hand_over(base_pages_under(range));
}

}  // namespace ebbtide::preload::anonymous
