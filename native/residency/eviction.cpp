// Taking frames from live pages: park, save if dirty, and leave the frame ready.
#include "residency/residency.hpp"

namespace ebbtide {

Page* Residency::choose_victim(bool desperate) {
  start_watching();
  return policy_.victim(loose_frames(), desperate);
}

Status Residency::park(Page& page) {
  if (page.state == State::kParked) return {};
  const auto move = [&] { return backend_.park(page.frame, table_.address(page)); };
  EBBTIDE_TRY(config_.times_faults ? move_time_.time(move) : move());
  set_out_of_reach(page, State::kParked);
  return {};
}

// For a page with a frame, neither busy nor pinned. Releases the lock if the page is dirty.
Status Residency::evict(Page& page) {
  if (page.frozen) return evict_frozen(page);
  EBBTIDE_TRY(park(page));
  if (is_garbage(page)) {
    tiers_.release(page.home);
    keep_idle(take_frame(page));
    return {};
  }
  has_evicted_ = true;
  if (page.dirty) {
    ++saving_;
    const Status saved = save(page);
    --saving_;
    if (!saved.ok()) {
      file(page, Queue::kHot);
      return saved;
    }
  }
  page.home.life = page.frame_life;
  if (!has_contents(page) && page.pins == 0) {  // it died on its way out
    tiers_.release(page.home);
    keep_idle(take_frame(page));
    return {};
  }
  file(page, Queue::kReady);
  if (page.pins == 0) split_if_glanced(page);
  return {};
}

// Frees no memory until the other holders follow, which they are asked to do.
Status Residency::evict_frozen(Page& page) {
  Ledger& ledger = account_.ledger();
  EBBTIDE_TRY(park(page));
  const PageUse seen = use(page);
  if (seen.is_free()) {
    tiers_.release(page.home);
  } else {
    has_evicted_ = true;
    if (page.dirty) {
      if (!ledger.has_copy(page.share)) EBBTIDE_TRY(save_for_all_holders(page));
      const SavedCopy copy = ledger.take_copy(account_.index(), page.share);
      page.home = {Backing::Kind::kDisk, 0, copy.checksum, 0, copy.slot};
    }
    page.home.life = seen.life;
    ledger.mark_leaving(account_.index(), page.share);
  }
  drop_frozen_frame(page);
  static_cast<void>(take_frame(page));
  return {};
}

// Leaves a copy in the ledger. If two holders write at once, the later copy is dropped, since
// admission counts a shared page once.
Status Residency::save_for_all_holders(Page& page) {
  Ledger& ledger = account_.ledger();
  ledger.mark_leaving(account_.index(), page.share);  // the other holders then wait for this copy
  const Status saved = save(page);
  file(page, Queue::kFrozen);
  if (!saved.ok()) {
    ledger.mark_staying(account_.index(), page.share);
    return saved;
  }
  ledger.offer_copy(account_.index(), page.share,
                    {static_cast<Slot>(page.home.place), page.home.checksum});
  tiers_.release(page.home);
  return {};
}

// Writes a parked page home, with the lock released. The caller files it again.
Status Residency::save(Page& page) {
  const Busy busy(*this, page);
  Status status;
  for (int attempt = 0; attempt < 2; ++attempt) {
    Backing home = page.home;
    status = home.kind == Backing::Kind::kCaller ? Status{} : tiers_.reserve(home);
    if (status.ok()) {
      const Unlocked unlocked(lock_);
      status = tiers_.save(page.frame, home, page.frozen);
    }
    if (status.ok()) {
      page.home = home;
      page.dirty = false;
      return {};
    }
    if (home.kind != Backing::Kind::kCaller) tiers_.release(home);
    account_.ledger().reap(account_.index());
    if (!reclaim_slot()) break;
  }
  return status;
}

// A clean page in memory can do without its copy on a full disk.
bool Residency::reclaim_slot() {
  for (const Queue queue : {Queue::kPinned, Queue::kOpen, Queue::kHot, Queue::kProbation,
                            Queue::kChosen, Queue::kFetched}) {
    for (Page* page = table_.oldest(queue); page != nullptr; page = table_.newer(*page)) {
      const Backing& home = page->home;
      if (home.kind == Backing::Kind::kCache ||
          (home.kind == Backing::Kind::kDisk && account_.ledger().slot_is_private(home.place))) {
        soil(*page);
        return true;
      }
    }
  }
  return false;
}

// Takes a page of lent zeros back to absent.
Status Residency::withdraw_loan(Page& page) {
  EBBTIDE_TRY(backend_.vacate(table_.address(page)));
  set_state(page, State::kAbsent);
  table_.move(page, Queue::kNone);
  page.home.life = use(page).life;  // whoever owns it now may have read those zeros
  return {};
}

}  // namespace ebbtide
