#include "preload/budget/usage_meter.hpp"

#include <algorithm>

#include "platform/memory.hpp"
#include "platform/process.hpp"
#include "preload/engine/engine.hpp"

namespace ebbtide::preload {
namespace {

// Stops at zero.
void lower_by(Tally& tally, std::int64_t amount) {
  std::int64_t seen = tally;
  while (seen != 0 && !tally.compare_exchange_weak(seen, seen - std::min(seen, amount))) {
  }
}

std::int64_t anonymous_frame_bytes(const ResidencyStats& stats) {
  return static_cast<std::int64_t>(stats.frame_bytes - stats.shared_bytes);
}

}  // namespace

Status UsageMeter::open() {
  EBBTIDE_TRY(status_of(sys::open_memory_usage(file_), Failure::kLedger));
  if (const auto usage = sys::read_memory_usage(file_)) {
    growth_of_shared_memory(usage->mapped_bytes);  // sets the baseline
    is_coarse_ = usage->mapped_bytes == 0;         // elsewhere libc, at least, counts there
    if (is_coarse_) {
      inherited_bytes_ = usage->anonymous_bytes;
      engine().residency.row().forked_bytes = engine().settings().max_budget;
    }
  }
  measure();
  return {};
}

void UsageMeter::reset_in_child() {
  file_.forget_users();
  inherited_bytes_ = 0;
  if (sys::open_memory_usage(file_) < 0) return;  // the launcher still surveys this process
  const auto usage = sys::read_memory_usage(file_);
  if (!usage) return;
  growth_of_shared_memory(usage->mapped_bytes);
  inherited_bytes_ = usage->anonymous_bytes - anonymous_frame_bytes(engine().residency.stats());
  raise_to(engine().residency.row().forked_bytes, inherited_bytes_);
}

bool UsageMeter::measure() {
  Row& row = engine().residency.row();
  const std::int64_t frames_before = anonymous_frame_bytes(engine().residency.stats());
  const auto usage = sys::read_memory_usage(file_);
  if (!usage) return false;
  const ResidencyStats stats = engine().residency.stats();
  row.shared_subpage_bytes = static_cast<std::int64_t>(stats.shared_bytes);
  const std::int64_t frames_after = anonymous_frame_bytes(stats);
  std::int64_t growth = growth_of_shared_memory(usage->mapped_bytes - row.shared_subpage_bytes);
  engine().ledger.totals().shared_memory_added += growth;
  // The kernel's figure includes the frames, so it is of no use if they changed much meanwhile.
  const auto [fewer, more] = std::minmax(frames_before, frames_after);
  if (more - fewer <= 2 * engine().settings().page_size) {
    std::int64_t level = usage->anonymous_bytes - fewer - inherited_bytes_;
    if (!is_coarse_) level = std::max<std::int64_t>(level, 0);
    // A rise in `faulted_bytes` counts only until the launcher has measured what it came to.
    Tally& published = is_coarse_ ? row.faulted_bytes : row.unpageable_bytes;
    growth += std::max<std::int64_t>(level - published.exchange(level), 0);
  }
  lower_by(row.expected_bytes, growth);
  if (is_coarse_ || row.forked_bytes == 0) return true;
  if (const auto faults = sys::minor_faults_of_process()) {
    row.faulted_bytes = *faults * static_cast<std::int64_t>(sys::page_size());
  }
  return true;
}

std::int64_t UsageMeter::unpageable_level() const {
  const Row& row = engine().residency.row();
  return is_coarse_ ? row.faulted_bytes : row.unpageable_bytes;
}

// No cheap figure shows the shared memory that a process has filled. But that is no more than it
// has come to map since the last call, and no more than the machine has gained.
std::int64_t UsageMeter::growth_of_shared_memory(std::int64_t mapped_bytes) {
  const std::int64_t shared_bytes = sys::machine_shared_bytes();
  const std::int64_t mapped = mapped_bytes - mapped_bytes_.exchange(mapped_bytes);
  const std::int64_t gained = shared_bytes - machine_shared_bytes_.exchange(shared_bytes);
  return std::max<std::int64_t>(std::min(mapped, gained), 0);
}

}  // namespace ebbtide::preload
