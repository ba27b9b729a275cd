#include "residency/fork_shares.hpp"

namespace ebbtide {

// The queue of shared pages is evicted from the front, so the least useful pages go in first.
void ForkShares::share_all() {
  for (const Queue queue : {Queue::kOffloading, Queue::kFetched, Queue::kChosen, Queue::kProbation,
                            Queue::kHot, Queue::kOpen}) {
    while (Page* page = pages_.oldest(queue)) {
      if (!share(*page).ok()) break;
    }
  }
}

Status ForkShares::share(Page& page) {
  if (page.state() == State::kAttached) EBBTIDE_TRY(pages_.protect(page, Access::kRead));
  const std::optional<Share> share = account_.ledger().claim_share(account_.index());
  if (!share) return {Failure::kNoRoom};
  frames_.convert_to_fork_shared();
  page.share = *share;
  pages_.mark_fork_shared(page, true);
  pages_.enqueue(page, Queue::kForkShared);
  return {};
}

bool ForkShares::make_private(Page& page) {
  assert(page.is_fork_shared());
  if (!account_.ledger().share_is_private(page.share)) return false;
  frames_.convert_to_private();
  account_.ledger().release_share(account_.index(), page.share);
  pages_.mark_fork_shared(page, false);
  pages_.enqueue_as_used(page);
  return true;
}

void ForkShares::release(Page& page, Frame frame) {
  assert(page.is_fork_shared());
  frames_.destroy_fork_shared(frame);
  if (account_.is_valid()) account_.ledger().release_share(account_.index(), page.share);
  pages_.mark_fork_shared(page, false);
}

Status ForkShares::evict(Page& page) {
  Ledger& ledger = account_.ledger();
  EBBTIDE_TRY(pages_.park(page));
  const PageUse seen = pages_.occupancy_of(page);
  if (seen.is_free()) {
    storage_.release(page.backing);
  } else {
    policy_.record_eviction();
    if (page.is_dirty()) {
      if (!has_copy(page)) EBBTIDE_TRY(save_for_all_holders(page));
      const SavedCopy copy = ledger.take_copy(account_.index(), page.share);
      page.backing = {Backing::Kind::kDisk, 0, copy.checksum, 0, copy.slot};
    }
    page.backing.generation = seen.generation;
    ledger.mark_leaving(account_.index(), page.share);
  }
  release(page, pages_.take_frame(page));
  return {};
}

// Leaves a copy in the ledger. If two holders save at once, the later copy is dropped, since
// admission counts a shared page only once.
Status ForkShares::save_for_all_holders(Page& page) {
  Ledger& ledger = account_.ledger();
  ledger.mark_leaving(account_.index(), page.share);  // the other holders then wait for this copy
  const Status saved = storage_.save(page);
  pages_.enqueue(page, Queue::kForkShared);
  if (!saved.ok()) {
    ledger.mark_staying(account_.index(), page.share);
    return saved;
  }
  assert(page.backing.kind == Backing::Kind::kDisk);  // an engine that forks has no host cache
  ledger.offer_copy(account_.index(), page.share,
                    {static_cast<Slot>(page.backing.place), page.backing.checksum});
  storage_.release(page.backing);
  return {};
}

bool ForkShares::is_being_saved_elsewhere(const Page& page) const {
  return account_.ledger().is_leaving(page.share) && page.is_dirty() && !has_copy(page);
}

bool ForkShares::are_over_budget() const {
  return pages_.size(Queue::kForkShared) != 0 && account_.shared_surplus(sys::now()) > 0;
}

Status ForkShares::shed(bool& progress) {
  for (Page* page = pages_.oldest(Queue::kForkShared); page != nullptr;
       page = pages_.newer(*page)) {
    if (page->is_pinned() || policy_.protects(*page) || is_being_saved_elsewhere(*page)) continue;
    progress = true;
    // Keeping a frame that another holder has saved would store its contents twice.
    const bool is_kept = !account_.ledger().is_leaving(page->share) && make_private(*page);
    return is_kept ? Status{} : evict(*page);
  }
  return {};
}

Status ForkShares::follow_other_holders() {
  const Ledger& ledger = account_.ledger();
  const std::int64_t changes = ledger.totals().share_changes;
  if (changes == changes_followed_) return {};
  bool is_complete = true;
  for (Page* next = pages_.oldest(Queue::kForkShared); next != nullptr;) {
    Page& page = *std::exchange(next, pages_.newer(*next));
    if (!ledger.is_leaving(page.share)) {
      make_private(page);
    } else if (page.is_pinned() || (page.is_dirty() && !has_copy(page))) {
      is_complete = make_private(page) && is_complete;
    } else {
      EBBTIDE_TRY(evict(page));  // this needs no transfer, so it keeps the lock and `next` is valid
    }
  }
  if (is_complete) changes_followed_ = changes;
  return {};
}

}  // namespace ebbtide
