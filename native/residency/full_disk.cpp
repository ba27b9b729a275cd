// Going on when the disk is full.
//
// Admission counts on memory and disk together, so it is right only if no page is in both. A clean
// page is, and only the process that has its frame can change that. So a process that finds the
// disk full asks every process to drop its duplicates, and waits until they have answered.
#include "ledger/division.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

// False if `failure` has another cause. Releases the lock while it waits.
bool Residency::relieve_full_disk(Status failure) {
  const bool is_full = failure.failure == Failure::kSpillLimit ||
                       (failure.failure == Failure::kSpillWrite &&
                        (failure.error == ENOSPC || failure.error == EDQUOT));
  if (!is_full || !config_.serves_faults) return false;
  Ledger& ledger = account_.ledger();
  const std::int64_t request = ++ledger.totals().full_disk_requests;
  // The second pass is for shared frames, which are freed only once every holder has followed.
  for (const std::int64_t awaited : {request, request + 1}) {
    raise_to(ledger.totals().full_disk_requests, awaited);
    ledger.wake_all();
    const auto is_awaited = [&](const Row& other) {
      return other.full_disk_answer < awaited && can_shrink(ledger, other, sys::now());
    };
    answer_full_disk();
    while (std::ranges::any_of(ledger.rows(), is_awaited)) {
      {
        const Unlocked unlocked(lock_);
        sys::sleep(sys::kMillisecond);
      }
      ledger.reap(account_.index());
      answer_full_disk();
    }
  }
  return true;
}

// Makes no transfer, so it keeps the lock.
void Residency::answer_full_disk() {
  const std::int64_t request = account_.ledger().totals().full_disk_requests;
  if (row().full_disk_answer == request) return;
  collect_frees();
  static_cast<void>(settle_shares());
  for (const Queue queue : {Queue::kFrozen, Queue::kPinned, Queue::kOpen, Queue::kHot,
                            Queue::kProbation, Queue::kChosen, Queue::kFetched, Queue::kLeaving}) {
    for (Page* page = table_.oldest(queue); page != nullptr;) {
      drop_duplicate(*std::exchange(page, table_.newer(*page)));
    }
  }
  while (const std::optional<Frame> frame = take_ready_frame()) destroy_frame(*frame);
  while (const std::optional<Frame> frame = take_spare_frame()) destroy_frame(*frame);
  row().full_disk_answer = request;
}

// Gives up the page's slot, or its frame if other processes need the slot.
void Residency::drop_duplicate(Page& page) {
  const Ledger& ledger = account_.ledger();
  const bool has_slot = !page.dirty && page.home.kind == Backing::Kind::kDisk;
  if (has_slot && !page.frozen && ledger.slot_is_private(page.home.place)) {
    soil(page);
  } else if ((has_slot || (page.frozen && ledger.has_copy(page.share))) && page.pins == 0 &&
             !policy_.favour().covers(table_.index(page))) {
    static_cast<void>(evict(page));
  }
}

}  // namespace ebbtide
