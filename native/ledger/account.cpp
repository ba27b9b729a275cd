#include "ledger/account.hpp"

#include <fcntl.h>

#include <algorithm>

#include "ledger/division.hpp"
#include "ledger/timing.hpp"

namespace ebbtide {

Status Account::open() {
  EBBTIDE_TRY(ledger_.take_row(ledger_.file(), index_));
  generation_ = row().generation;
  return {};
}

std::int64_t Account::room() const {
  const std::int64_t bytes = frame_budget(ledger_) - ledger_.resident_bytes();
  return (bytes < 0 ? bytes - page_size() + 1 : bytes) / page_size();
}

std::int64_t Account::leeway() const {
  const std::int64_t left = room();
  const std::int64_t to_fixed = (row().fixed_bytes - row().frame_bytes) / page_size();
  const bool alone = ledger_.rows().size() == 1 && ledger_.shared_bytes() == 0;
  if (alone) return std::max(left, std::min(to_fixed, std::int64_t{0}));
  if (left >= 0 && !others_are_hungry()) return left;
  const std::int64_t level = fair_level(ledger_, sys::now());
  const std::int64_t to_level = std::max(level / page_size() - frames(), to_fixed);
  return std::min(to_level, std::max(left, std::int64_t{0}));
}

std::int64_t Account::even_part() const {
  const std::int64_t others = std::ranges::count_if(
      ledger_.rows(), [&](const Row& other) { return &other != &row() && other.frame_bytes != 0; });
  if (others == 0) return INT64_MAX;
  return (frame_budget(ledger_) - ledger_.shared_bytes()) / page_size() / (others + 1);
}

std::int64_t Account::shared_surplus() const {
  const JobTotals& totals = ledger_.totals();
  if (totals.shares.claimed == 0) return 0;
  return totals.shares.claimed - totals.shares_leaving -
         fair_level(ledger_, sys::now()) / page_size();
}

bool Account::others_are_hungry() const {
  const sys::Nanoseconds now = sys::now();
  return std::ranges::any_of(
      ledger_.rows(), [&](const Row& other) { return &other != &row() && is_hungry(other, now); });
}

bool Account::others_will_shrink() const {
  const sys::Nanoseconds now = sys::now();
  const std::int64_t level = fair_level(ledger_, now);
  bool all_awake = true;
  for (const Row& other : ledger_.rows()) {
    if (&other == &row() || other.heartbeat == 0) continue;
    const bool awake = can_shrink(ledger_, other, now);
    if (awake && other.frame_bytes > std::max(level, other.fixed_bytes.load())) return true;
    all_awake = all_awake && awake;
  }
  return all_awake && ledger_.shared_bytes() > level;
}

// Raises the row first and checks after, so that two processes cannot both take the last frame.
bool Account::try_take() {
  if (leeway() <= 0) return false;
  row().frame_bytes += page_size();
  if (room() < 0) {
    give_back();
    return false;
  }
  raise_to(ledger_.totals().peak_counted_bytes, ledger_.counted_bytes());
  return true;
}

void Account::take() { row().frame_bytes += page_size(); }

void Account::hunger() {
  constexpr std::int64_t kStep = 8;
  constexpr sys::Nanoseconds kBetweenRings = kLongestRound / 20;
  const sys::Nanoseconds now = sys::now();
  row().wanted_bytes = row().frame_bytes + kStep * page_size();
  row().wanted_until = now + response_time(ledger_.totals());
  if (ledger_.rows().size() > 1 && now - last_rung_ > kBetweenRings) {
    last_rung_ = now;
    ledger_.wake_all();
  }
}

Status Account::take_child_row() {
  EBBTIDE_TRY(status_of(child_lock_.reopen(ledger_.file(), O_RDWR), Failure::kLedger));
  return ledger_.take_row(child_lock_, child_index_);
}

void Account::open_child_row(std::int64_t copy_bytes) {
  ledger_.share_with_child(index_, child_index_);
  Row& child = ledger_.row(child_index_);
  child.frame_bytes = row().frame_bytes.load();
  child.heartbeat = row().heartbeat.load();
  child.surveying_faulted_bytes = child.surveyed_faulted_bytes = -copy_bytes;
  raise_to(row().forked_bytes, row().other_bytes);
  child.forked_bytes = row().forked_bytes.load();
}

void Account::become_child() {
  ledger_.file().take(child_lock_);
  index_ = child_index_;
  generation_ = row().generation;
}

}  // namespace ebbtide
