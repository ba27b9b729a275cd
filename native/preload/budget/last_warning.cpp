#include "preload/budget/last_warning.hpp"

#include "ledger/timing.hpp"

namespace ebbtide::preload {

void wait_for_last_warning(const Ledger& ledger, std::int64_t excess_bytes) {
  JobTotals& totals = ledger.totals();
  if (!totals.owes_last_warning) return;
  // Shared memory that has only been mapped may never be filled.
  for (const Row& row : ledger.rows()) excess_bytes -= row.expected_bytes;
  if (excess_bytes <= 0) return;
  totals.wants_last_warning = true;
  const sys::Nanoseconds deadline = sys::now() + patience(totals);
  while (totals.owes_last_warning && sys::now() < deadline) sys::sleep(kLongestRound / 20);
  totals.owes_last_warning = false;
}

}  // namespace ebbtide::preload
