#include "residency/full_disk.hpp"

#include "ledger/division.hpp"

namespace ebbtide {

bool FullDisk::explains(Status failure) {
  return failure.failure == Failure::kSpillLimit ||
         (failure.failure == Failure::kSpillWrite &&
          (failure.error == ENOSPC || failure.error == EDQUOT));
}

void FullDisk::ask_all_processes() {
  Ledger& ledger = account_.ledger();
  const std::int64_t request = ++ledger.totals().full_disk_requests;
  // The second pass is for shared frames, which are freed only once every holder has followed.
  for (const std::int64_t awaited : {request, request + 1}) {
    raise_to(ledger.totals().full_disk_requests, awaited);
    ledger.wake_all();
    const auto is_awaited = [&](const Row& other) {
      return other.full_disk_answer < awaited && can_shrink(ledger, other, sys::now());
    };
    answer();
    const sys::Nanoseconds deadline = sys::now() + patience(ledger.totals());
    while (std::ranges::any_of(ledger.rows(), is_awaited) && sys::now() < deadline) {
      {
        const Unlocked unlocked(pages_.lock());
        sys::sleep(sys::kMillisecond);
      }
      ledger.reap(account_.index());
      answer();
    }
  }
}

void FullDisk::answer() {
  const std::int64_t request = account_.ledger().totals().full_disk_requests;
  if (account_.row().full_disk_answer == request) return;
  evictor_.collect_frees();
  static_cast<void>(shares_.follow_other_holders());
  for (const Queue queue :
       {Queue::kForkShared, Queue::kPinned, Queue::kOpen, Queue::kHot, Queue::kProbation,
        Queue::kChosen, Queue::kFetched, Queue::kOffloading}) {
    pages_.for_each_in(queue, [&](Page& page) { evictor_.drop_duplicate(page); });
  }
  while (const std::optional<Frame> frame = frames_.take_ready()) frames_.destroy(*frame);
  while (const std::optional<Frame> frame = evictor_.take_spare_frame()) frames_.destroy(*frame);
  // Subpages are duplicates too. The reclaimer writes them out, and the answer waits for that.
  if (!has_subpages_to_give_up()) account_.row().full_disk_answer = request;
}

}  // namespace ebbtide
