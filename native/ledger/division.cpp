#include "ledger/division.hpp"

#include <algorithm>

#include "ledger/timing.hpp"

namespace ebbtide {
namespace {

// See Row::forked_bytes.
std::int64_t guessed_copies(const Row& row) {
  const std::int64_t faulted = row.faulted_bytes - row.surveyed_faulted_bytes;
  return std::min(std::max(faulted, std::int64_t{0}), row.forked_bytes.load());
}

// What all processes would hold if each were capped at `level`.
std::int64_t total_at(const Ledger& ledger, std::int64_t level, sys::Nanoseconds now) {
  std::int64_t total = std::min(ledger.shared_bytes(), level);
  for (const Row& row : ledger.rows()) {
    const std::int64_t held = row.frame_bytes;
    const std::int64_t demand =
        wants_frames(row, now) ? std::max(held, row.wanted_bytes.load()) : held;
    const std::int64_t kept =
        std::max(row.fixed_bytes.load(), can_shrink(ledger, row, now) ? 0 : held);
    total += std::min(demand, std::max(level, kept));
  }
  return total;
}

}  // namespace

bool wants_frames(const Row& row, sys::Nanoseconds now) { return row.wanted_until > now; }

bool can_shrink(const Ledger& ledger, const Row& row, sys::Nanoseconds now) {
  return row.heartbeat != 0 && now - row.heartbeat < patience(ledger.totals());
}

std::int64_t frame_budget(const Ledger& ledger) {
  return promisable_bytes(ledger) - ledger.totals().code_room_bytes;
}

std::int64_t promisable_bytes(const Ledger& ledger) {
  const JobTotals& totals = ledger.totals();
  std::int64_t available = totals.budget - totals.headroom - totals.unseen_bytes -
                           (totals.shared_memory_added - totals.shared_memory_surveyed);
  for (const Row& row : ledger.rows()) {
    available -=
        row.unpageable_bytes + row.expected_bytes + row.claimed_bytes + guessed_copies(row);
  }
  return available;
}

bool holds_what_others_need(const Ledger& ledger, const Row& row, sys::Nanoseconds now) {
  if (row.full_disk_answer < ledger.totals().full_disk_requests) return true;
  const std::int64_t level = fair_level(ledger, now);
  if (level == kNoLevel) return false;
  return row.frame_bytes > std::max(level, row.fixed_bytes.load()) ||
         ledger.shared_bytes() > level || ledger.totals().shares_leaving != 0;
}

std::int64_t fair_level(const Ledger& ledger, sys::Nanoseconds now) {
  const std::int64_t available = frame_budget(ledger);
  if (total_at(ledger, kNoLevel, now) <= available) return kNoLevel;
  const std::int64_t page = ledger.settings().page_size;
  std::int64_t fits = 0;
  std::int64_t too_high = available / page + 1;
  while (too_high - fits > 1) {
    const std::int64_t middle = (fits + too_high) / 2;
    (total_at(ledger, middle * page, now) <= available ? fits : too_high) = middle;
  }
  return fits * page;
}

}  // namespace ebbtide
