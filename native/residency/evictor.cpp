#include "residency/evictor.hpp"

namespace ebbtide {

Status Evictor::evict(Page& page, bool may_split) {
  assert(page.has_frame() && !page.is_busy());
  if (page.is_fork_shared()) return shares_.evict(page);
  if (page.queue() == Queue::kFetched) policy_.replacement.record_wrong_guess();
  const bool stays = page.queue() == Queue::kOffloading && page.stays_once_saved;
  EBBTIDE_TRY(pages_.park(page));
  if (pages_.frame_holds_freed_data(page)) {
    forget_parked(page);
    return {};
  }
  policy_.record_eviction();
  storage_.disk().pause_codecs(!frames_.can_afford_codecs());
  ++saving_;
  if (may_split) splitter_.split_if_due(page);
  const Status saved = page.is_dirty() ? storage_.save(page) : Status{};
  --saving_;
  if (page.state() == State::kSplit) return {};
  if (!saved.ok()) {
    pages_.enqueue(page, Queue::kHot);
    return saved;
  }
  pages_.record_backing_generation(page);
  // Another thread may have freed or pinned the page while it was being saved.
  if (!pages_.has_valid_backing(page) && !page.is_pinned()) {
    forget_parked(page);
  } else if (stays) {
    pages_.enqueue_as_used(page);
  } else {
    pages_.enqueue(page, Queue::kReady);
  }
  return {};
}

void Evictor::forget_parked(Page& page) {
  storage_.release(page.backing);
  frames_.keep_idle(pages_.take_frame(page));
}

Status Evictor::discard(Page& page) {
  assert(!page.is_busy());
  if (page.has_frame()) {
    EBBTIDE_TRY(pages_.park(page));
    const Frame frame = pages_.take_frame(page);
    if (page.is_fork_shared()) {
      shares_.release(page, frame);
    } else {
      frames_.keep_idle(frame);
    }
  } else if (page.state() == State::kSplit) {
    EBBTIDE_TRY(subpages_.drop(page));
    SparseAccess::forget_evidence(page);
    room_.release_surplus();
  } else if (page.state() != State::kAbsent) {
    EBBTIDE_TRY(pages_.vacate(page));
  }
  pages_.dequeue(page);
  storage_.release(page.backing);
  return {};
}

void Evictor::collect_frees() {
  pages_.collect_frees([&](Page& page) { reclaim_freed(page); });
}

// The page can be allocated again at any moment. So its contents are dropped only if it is still
// free after it has been put out of the program's reach.
void Evictor::reclaim_freed(Page& page) {
  if (page.state() == State::kAbsent) {
    if (!pages_.has_valid_backing(page)) static_cast<void>(discard(page));
  } else if (page.state() == State::kSplit || page.is_fork_shared()) {
    if (!pages_.is_free(page)) return;
    const Status closed = page.is_fork_shared() ? pages_.park(page) : subpages_.seal(page);
    if (closed.ok() && pages_.is_free(page)) static_cast<void>(discard(page));
  } else if (page.has_frame() && (pages_.is_free(page) || pages_.frame_holds_freed_data(page))) {
    // The frame stays where it is for the next owner, whose first touch must be seen.
    if (policy_.is_watching() && config_.serves_faults) static_cast<void>(pages_.hide(page));
    storage_.mark_dirty_and_release(page);
    pages_.enqueue(page, Queue::kFree);
  }
}

std::optional<Frame> Evictor::take_spare_frame() {
  collect_frees();
  if (const std::optional<Frame> idle = frames_.take_idle()) return idle;
  while (Page* page = pages_.oldest(Queue::kFree)) {
    if ((pages_.is_free(*page) || pages_.frame_holds_freed_data(*page)) &&
        pages_.park(*page).ok() && pages_.frame_holds_freed_data(*page)) {
      storage_.release(page->backing);
      return pages_.take_frame(*page);
    }
    // It has a new owner, which may have written to it without a fault.
    page->history.is_hot = true;
    const bool is_open = config_.serves_faults && page->state() == State::kAttached;
    pages_.enqueue(*page, is_open ? Queue::kOpen : Queue::kHot);
  }
  return std::nullopt;
}

// This gives up the page's slot, or its frame if other processes need the slot.
void Evictor::drop_duplicate(Page& page) {
  const bool has_slot = !page.is_dirty() && page.backing.kind == Backing::Kind::kDisk;
  if (has_slot && !page.is_fork_shared() && storage_.disk().is_private(page.backing)) {
    storage_.mark_dirty_and_release(page);
  } else if ((has_slot || (page.is_fork_shared() && shares_.has_copy(page))) && !page.is_pinned() &&
             !policy_.protects(page)) {
    static_cast<void>(evict(page, false));  // splitting it would release the lock
  }
}

}  // namespace ebbtide
