#include "ledger/admission.hpp"

#include <algorithm>

#include "ledger/division.hpp"

namespace ebbtide {
namespace {

struct Promises {
  std::int64_t granted = 0;
  std::int64_t asked = 0;
};

// Bytes move from asked to granted, and at a fork back again and on to the pages. The order of
// these reads is such that none are missed on the way.
Promises add_up(const Ledger& ledger) {
  Promises sum;
  for (const Row& row : ledger.rows()) {
    const std::int64_t asked_before = row.asked_bytes;
    sum.granted += row.promised_bytes;
    sum.asked += std::max(asked_before, row.asked_bytes.load());
  }
  sum.granted += ledger.totals().promised_pages.claimed * ledger.settings().page_size;
  return sum;
}

}  // namespace

std::int64_t promised_bytes(const Ledger& ledger) { return add_up(ledger).granted; }

std::int64_t Admission::memory_bytes() const {
  return std::max(promisable_bytes(ledger_) - transit_bytes_, transit_bytes_ / 2);
}

Admission::Verdict Admission::ask_job(std::int64_t bytes) {
  // With k rows, a row may keep 1/(1024 k) of the capacity to spare. That adds up to under 1%.
  constexpr std::int64_t kSpareParts = 1024;
  const std::int64_t capacity = memory_bytes() + ledger_.totals().spill_capacity;
  max_spare_ = capacity / kSpareParts / std::ssize(ledger_.rows());
  const std::int64_t held = row_->promised_bytes.load(std::memory_order_relaxed);
  const std::int64_t needed = block_bytes_ + bytes - held;

  row_->asked_bytes = needed + max_spare_;
  const Promises job = add_up(ledger_);
  const std::int64_t left = capacity - job.granted - job.asked + max_spare_;
  Verdict verdict = job.granted + needed > capacity ? Verdict::kRefused : Verdict::kContended;
  if (left >= 0) {
    row_->promised_bytes.store(held + needed + std::min(left, max_spare_),
                               std::memory_order_release);
    verdict = Verdict::kGranted;
  }
  row_->asked_bytes.store(0, std::memory_order_release);
  return verdict;
}

void Admission::change(std::int64_t bytes) {
  block_bytes_ += bytes;
  const std::int64_t held = row_->promised_bytes.load(std::memory_order_relaxed);
  row_->promised_bytes.store(std::clamp(held, block_bytes_, block_bytes_ + max_spare_),
                             std::memory_order_release);
}

}  // namespace ebbtide
