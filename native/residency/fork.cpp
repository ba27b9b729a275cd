// Forks. Parent and child keep one set of frames, *frozen*: read-only, and charged to the job once.
// A write copies the frame into a private one. The last holder thaws it.
//
// Left to the kernel, copy-on-write would split huge pages and double memory unseen. Only pinned
// pages are left to it, since a system call may be writing to them; both sides are charged for
// those.
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::before_fork(std::int64_t copy_bytes) {
  const auto page_size = static_cast<std::int64_t>(table_.page_size());
  lock_.lock();
  forking_ = true;
  while (busy_pages_ != 0) changed_.wait(lock_);
  EBBTIDE_TRY(join_all());  // their slots are about to be shared

  // Private frames are cheap to give up now, and dear once frozen.
  const std::int64_t needed = copy_bytes / page_size + static_cast<std::int64_t>(config_.floor);
  while (true) {
    std::optional<Frame> frame = take_spare_frame();
    if (!frame) frame = take_ready_frame();
    if (frame) {
      destroy_frame(*frame);
      continue;
    }
    Page* victim = table_.oldest(Queue::kFetched);
    if (victim == nullptr && account_.room() < needed) victim = choose_victim(true);
    if (victim == nullptr || !evict(*victim).ok()) break;
  }

  EBBTIDE_TRY(account_.take_child_row());
  for (const Queue queue : {Queue::kLeaving, Queue::kFetched, Queue::kChosen, Queue::kProbation,
                            Queue::kHot, Queue::kOpen}) {
    while (Page* page = table_.oldest(queue)) {
      if (!freeze(*page).ok()) break;  // the rest are left to the kernel
    }
  }
  account_.open_child_row(copy_bytes);
  return {};
}

void Residency::after_fork_in_parent() {
  account_.leave_child_row();
  forking_ = false;
  changed_.notify_all();
  lock_.unlock();
}

void Residency::after_fork_in_child() {
  account_.become_child();
  spill_file().forget_users();
  changed_.forget_waiters();
  work_.forget_waiters();
  prediction_.forget();
  policy_.favour() = {};
  stalled_threads_ = 0;
  needs_io_threads_ = false;
  forking_ = false;
  // The threads that held pins are gone.
  for (Page& page : table_.first(pinned_pages_ == 0 ? 0 : occupancy_.pages_ever())) {
    while (page.pins > (page.wired ? 1 : 0)) drop_pin(page);
  }
  publish_pins();
  lock_.unlock();
}

Status Residency::freeze(Page& page) {
  if (page.state == State::kAttached) {
    EBBTIDE_TRY(backend_.protect(page.frame, table_.address(page), Access::kRead));
    set_state(page, State::kAttached);
  }
  const std::optional<Share> share = account_.ledger().claim_share(account_.index());
  if (!share) return {Failure::kNoRoom};
  account_.give_back();
  page.frozen = true;
  ++frozen_pages_;
  page.share = *share;
  file(page, Queue::kFrozen);
  return {};
}

bool Residency::thaw(Page& page) {
  if (!account_.ledger().share_is_private(page.share)) return false;
  account_.take();
  account_.ledger().release_share(account_.index(), page.share);
  page.frozen = false;
  --frozen_pages_;
  file_as_used(page);
  return true;
}

// The frame is parked, or overwritten. The caller sets the page's state.
void Residency::drop_frozen_frame(Page& page) {
  backend_.destroy_frame(page.frame);
  if (account_.is_valid()) account_.ledger().release_share(account_.index(), page.share);
  page.frozen = false;
  --frozen_pages_;
}

}  // namespace ebbtide
