#include "preload/memory/pins.hpp"

#include <algorithm>

#include "ledger/division.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

// Wires the range if it fits. If not, writes the reason.
bool try_wire(const volatile void* first, std::size_t size, const char* call, Text& reason) {
  if (anonymous::is_in_zone(first)) {
    anonymous::keep_in_memory({address_of(first), size});
    return true;
  }
  const Range range = managed_part(first, size);
  if (range.empty()) return true;
  const EngineCall residency;
  const std::size_t page = engine().page_size();
  std::size_t needed = 0;
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    if (!residency->is_wired({start, page}) && !residency->shows_file(start)) needed += page;
  }
  // A stack or a stream's buffer is granted even to a job that is over its budget already.
  const std::size_t room = room_to_wire();
  if (needed <= room || needed + residency->stats().pinned_bytes <= kFloorFrames * page) {
    require(residency->wire(range));
    return true;
  }
  reason << call << " needs " << Bytes{needed} << " to stay in memory, and the budget has "
         << Bytes{room} << " left for that. Raise --budget.";
  return false;
}

}  // namespace

Range managed_part(const volatile void* start, std::size_t size) {
  if (!is_managed(start)) return {};
  if (anonymous::is_in_zone(start)) return anonymous::prepare_to_pin({address_of(start), size});
  const std::size_t used = engine().residency.occupancy().pages_ever() * engine().page_size();
  return Range{address_of(start), std::min(size, arena().size)}.overlap({arena().start, used});
}

std::size_t max_transfer_pin_bytes() {
  const std::size_t minimum = kFloorFrames / 2 * engine().page_size();
  std::int64_t processes = 0;
  for (const Row& row : engine().ledger.rows()) processes += row.taken ? 1 : 0;
  const std::int64_t quarter =
      frame_budget(engine().ledger) / (4 * std::max(processes, std::int64_t{1}));
  const auto allowed = static_cast<std::size_t>(std::max(quarter, std::int64_t{0}));
  return std::max(std::min(allowed, engine().settings().max_transfer_pin_bytes), minimum);
}

std::size_t room_to_wire() {
  std::int64_t room = promisable_bytes(engine().ledger);
  for (const Row& row : engine().ledger.rows()) room -= row.fixed_bytes;
  return static_cast<std::size_t>(std::max(room, std::int64_t{0}));
}

void Pins::hold(PinRequest request) {
  require(EngineCall()->pin({&request, 1}));
  requests_[count_++] = request;
  fork_generation_ = engine().fork_generation;
}

void Pins::release() {
  if (fork_generation_ == engine().fork_generation) EngineCall()->unpin({requests_.data(), count_});
}

bool wire(const volatile void* start, std::size_t size, const char* call) {
  if (!is_managed(start)) return true;
  Text line;
  if (try_wire(start, size, call, line << kMessagePrefix)) return true;
  line.print_line();
  return false;
}

void wire_or_stop(const volatile void* start, std::size_t size, const char* call) {
  if (!is_managed(start)) return;
  Text reason;
  if (!try_wire(start, size, call, reason)) stop(reason.c_str());
}

}  // namespace ebbtide::preload
