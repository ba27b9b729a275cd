#include "ledger/account.hpp"

#include <fcntl.h>

#include <algorithm>

#include "ledger/division.hpp"
#include "ledger/timing.hpp"
#include "platform/process.hpp"

namespace ebbtide {

Status Account::open() {
  EBBTIDE_TRY(ledger_.take_row(ledger_.file(), index_));
  generation_ = row().generation;
  row().process_id = sys::process_id();
  return {};
}

std::int64_t Account::job_frames_left() const {
  const std::int64_t bytes = frame_budget(ledger_) - ledger_.resident_bytes();
  return (bytes < 0 ? bytes - page_size() + 1 : bytes) / page_size();
}

std::int64_t Account::own_frames_left(sys::Nanoseconds now) const {
  const std::int64_t left = job_frames_left();
  const std::int64_t to_fixed = (row().fixed_bytes - row().frame_bytes) / page_size();
  const bool alone = ledger_.rows().size() == 1 && ledger_.shared_bytes() == 0;
  if (alone) return std::max(left, std::min(to_fixed, std::int64_t{0}));
  if (left >= 0 && !others_want_frames(now)) return left;
  const std::int64_t level = fair_level(ledger_, now);
  const std::int64_t to_level = std::max(level / page_size() - frames(), to_fixed);
  return std::min(to_level, std::max(left, std::int64_t{0}));
}

std::int64_t Account::even_part() const {
  const std::int64_t others = std::ranges::count_if(
      ledger_.rows(), [&](const Row& other) { return &other != &row() && other.frame_bytes != 0; });
  if (others == 0) return INT64_MAX;
  return (frame_budget(ledger_) - ledger_.shared_bytes()) / page_size() / (others + 1);
}

std::int64_t Account::shared_surplus(sys::Nanoseconds now) const {
  const JobTotals& totals = ledger_.totals();
  if (totals.shares.claimed == 0) return 0;
  return totals.shares.claimed - totals.shares_leaving - fair_level(ledger_, now) / page_size();
}

bool Account::others_want_frames(sys::Nanoseconds now) const {
  return std::ranges::any_of(ledger_.rows(), [&](const Row& other) {
    return &other != &row() && wants_frames(other, now);
  });
}

bool Account::others_need_spare_frames(sys::Nanoseconds now) const {
  return job_frames_left() <= 0 && others_want_frames(now) && !wants_frames(row(), now);
}

bool Account::others_will_shrink(sys::Nanoseconds now) const {
  const std::int64_t level = fair_level(ledger_, now);
  bool all_respond = true;
  for (const Row& other : ledger_.rows()) {
    if (&other == &row() || other.heartbeat == 0) continue;
    const bool responds = can_shrink(ledger_, other, now);
    if (responds && other.frame_bytes > std::max(level, other.fixed_bytes.load())) return true;
    all_respond = all_respond && responds;
  }
  return all_respond && ledger_.shared_bytes() > level;
}

// This charges first and checks afterwards, so that two processes cannot both take the last frame.
bool Account::try_charge(sys::Nanoseconds now) {
  if (own_frames_left(now) <= 0) return false;
  charge();
  if (job_frames_left() < 0) {
    refund();
    return false;
  }
  ledger_.record_peak();
  return true;
}

void Account::request_frames(sys::Nanoseconds now) {
  constexpr std::int64_t kStep = 8;
  constexpr sys::Nanoseconds kBetweenWakeups = kLongestRound / 20;
  row().wanted_bytes = row().frame_bytes + kStep * page_size();
  row().wanted_until = now + response_time(ledger_.totals());
  if (ledger_.rows().size() > 1 && now - woke_others_at_ > kBetweenWakeups) {
    woke_others_at_ = now;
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
  raise_to(row().forked_bytes, row().unpageable_bytes);
  child.forked_bytes = row().forked_bytes.load();
}

void Account::become_child() {
  ledger_.file().take(child_lock_);
  index_ = child_index_;
  generation_ = row().generation;
  row().process_id = sys::process_id();
}

}  // namespace ebbtide
