#include "preload/pins.hpp"

#include <algorithm>

#include "ledger/division.hpp"
#include "preload/fork.hpp"
#include "preload/report.hpp"

namespace ebbtide::preload {
namespace {

// Wires the range if it fits. If not, says why in `line`.
bool try_wire(Range range, const char* call, Text& line) {
  if (range.empty()) return true;
  const EngineCall engine;
  const std::size_t page = process().page_size();
  const std::int64_t pool = frame_budget(process().ledger);
  std::int64_t fixed = 0;
  for (const Row& row : process().ledger.rows()) fixed += row.fixed_bytes;
  std::size_t needed = 0;
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    if (!engine->is_wired({start, page}) && !engine->shows_file(start)) needed += page;
  }
  // A stack or a stream's buffer is granted even to a job that is over its budget already.
  const auto room = static_cast<std::size_t>(std::max(pool - fixed, std::int64_t{0}));
  if (needed <= room || needed + engine->stats().pinned_bytes <= kFloorFrames * page) {
    require(engine->wire(range));
    return true;
  }
  line << call << " needs " << Bytes{needed} << " to stay in memory, and the budget has "
       << Bytes{room} << " left for that. Raise --budget.";
  return false;
}

}  // namespace

Range managed_part(const volatile void* start, std::size_t size) {
  if (!is_managed(start)) return {};
  const std::size_t used = process().residency.occupancy().pages_ever() * process().page_size();
  return Range{address_of(start), std::min(size, arena().size)}.overlap({arena().start, used});
}

std::size_t pin_allowance() {
  const Process& self = process();
  const std::size_t least = kFloorFrames / 2 * self.page_size();
  std::int64_t processes = 0;
  for (const Row& row : self.ledger.rows()) processes += row.taken ? 1 : 0;
  const std::int64_t quarter =
      frame_budget(self.ledger) / (4 * std::max(processes, std::int64_t{1}));
  const auto allowed = static_cast<std::size_t>(std::max(quarter, std::int64_t{0}));
  return std::max(std::min(allowed, self.settings().max_transfer_pin_bytes), least);
}

void Pins::hold(PinRequest request) {
  require(EngineCall()->pin({&request, 1}));
  requests_[count_++] = request;
  generation_ = fork_generation();
}

void Pins::release() {
  if (generation_ == fork_generation()) EngineCall()->unpin({requests_.data(), count_});
}

bool wire(const volatile void* start, std::size_t size, const char* call) {
  if (!is_managed(start)) return true;
  Text line;
  if (try_wire(managed_part(start, size), call, line << "ebbtide: ")) return true;
  line.print_line();
  return false;
}

void wire_or_stop(const volatile void* start, std::size_t size, const char* call) {
  if (!is_managed(start)) return;
  Text line;
  if (!try_wire(managed_part(start, size), call, line << "ebbtide: stopped: ")) stop(line);
}

}  // namespace ebbtide::preload
