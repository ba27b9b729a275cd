#include "pages/pages.hpp"

namespace ebbtide {

bool Pages::open(PagesOptions options) {
  options_ = options;
  return PageTable::open(backend_.space(), backend_.page_size()) &&
         occupancy_.open(backend_.space(), backend_.page_size());
}

const char* Pages::check() {
  std::size_t pinned = 0, queued = 0;
  for (const Page& page : first(occupancy_.pages_ever())) {
    const bool queue_has_frames = page.queue_ != Queue::kNone && page.queue_ <= Queue::kForkShared;
    if (page.has_frame() != queue_has_frames) return "a page is in the wrong kind of queue";
    if (page.is_fork_shared_ != (page.queue_ == Queue::kForkShared)) {
      return "a fork-shared page is in the wrong queue";
    }
    if (page.has_frame() && !page.is_fork_shared_ &&
        page.is_pinned() != (page.queue_ == Queue::kPinned)) {
      return "a pinned page can be evicted, or an unpinned one cannot";
    }
    if (page.is_writable() && (!page.is_dirty_ || page.is_fork_shared_)) {
      return "a write would go unnoticed";
    }
    if (page.queue_ == Queue::kReady && page.is_dirty_) return "a dirty page could be dropped";
    pinned += page.is_pinned() ? 1 : 0;
    queued += page.queue_ != Queue::kNone ? 1 : 0;
  }
  return pinned == pinned_count_ ? check_queues(queued) : "the pins do not add up";
}

const char* Pages::check_queues(std::size_t queued) {
  for (int number = 1; number < static_cast<int>(Queue::kCount); ++number) {
    const auto queue = static_cast<Queue>(number);
    std::size_t length = 0;
    for (Page* page = oldest(queue); page != nullptr; page = newer(*page), ++length) {
      if (page->queue_ != queue || queued-- == 0) return "a queue's links are broken";
    }
    if (length != size(queue)) return "a queue's length is wrong";
  }
  return queued == 0 ? nullptr : "a queue has lost a page";
}

bool Pages::has_valid_backing(const Page& page) const {
  return page.backing.is_external() || (page.backing.kind != Backing::Kind::kNone &&
                                        page.backing.generation == occupancy_of(page).generation);
}

bool Pages::frame_holds_freed_data(const Page& page) const {
  return page.is_out_of_reach() && !page.backing.is_external() &&
         page.frame_generation_ != occupancy_of(page).generation;
}

void Pages::enqueue(Page& page, Queue queue) {
  if (page.is_fork_shared_) {
    if (page.queue_ != Queue::kForkShared) move(page, Queue::kForkShared);
  } else {
    move(page, page.has_frame() && page.is_pinned() ? Queue::kPinned : queue);
  }
}

void Pages::enqueue_as_used(Page& page) {
  assert(page.has_frame());
  if (is_free(page) || frame_holds_freed_data(page)) {
    enqueue(page, Queue::kFree);
  } else if (options_.has_open_queue && page.state_ == State::kAttached) {
    enqueue(page, Queue::kOpen);
  } else {
    enqueue(page, page.history.is_hot ? Queue::kHot : Queue::kProbation);
  }
}

void Pages::give_frame(Page& page, Frame frame) {
  assert(page.state_ == State::kAbsent);
  page.frame_ = frame;
  // Undefined contents too must read the same twice, so they are saved like any write.
  page.is_dirty_ = page.backing.kind == Backing::Kind::kNone;
  set_out_of_reach(page, State::kParked);
}

Frame Pages::take_frame(Page& page) {
  assert(page.state_ == State::kParked && !page.is_busy_);
  dequeue(page);
  set_state(page, State::kAbsent);
  page.is_dirty_ = false;
  return page.frame_;
}

Status Pages::attach(Page& page, Access access) {
  assert(page.is_out_of_reach() && (access == Access::kRead || !page.is_fork_shared_));
  EBBTIDE_TRY(page.state_ == State::kHidden ? backend_.protect(page.frame_, address(page), access)
                                            : backend_.attach(page.frame_, address(page), access));
  set_state(page, State::kAttached, access == Access::kWrite);
  enqueue_as_used(page);
  return {};
}

Status Pages::attach_copy(Page& page, Frame frame) {
  assert(page.state_ == State::kLent || page.state_ == State::kAttached);
  EBBTIDE_TRY(backend_.attach(frame, address(page), Access::kWrite));
  page.frame_ = frame;
  set_state(page, State::kAttached, true);
  return {};
}

Status Pages::protect(Page& page, Access access) {
  assert(page.state_ == State::kAttached && (access == Access::kRead || !page.is_fork_shared_));
  EBBTIDE_TRY(backend_.protect(page.frame_, address(page), access));
  set_state(page, State::kAttached, access == Access::kWrite);
  return {};
}

// This costs a third as much as parking the page.
Status Pages::hide(Page& page) {
  if (page.state_ != State::kAttached) return {};
  EBBTIDE_TRY(backend_.protect(page.frame_, address(page), Access::kNone));
  set_out_of_reach(page, State::kHidden);
  return {};
}

Status Pages::park(Page& page) {
  assert(page.has_frame());
  if (page.state_ == State::kParked) return {};
  const auto move_frame = [&] { return backend_.park(page.frame_, address(page)); };
  EBBTIDE_TRY(options_.measures_move_time ? move_time_.time(move_frame) : move_frame());
  set_out_of_reach(page, State::kParked);
  return {};
}

Status Pages::vacate(Page& page) {
  assert(page.state_ != State::kParked);
  EBBTIDE_TRY(backend_.vacate(address(page)));
  dequeue(page);
  set_state(page, State::kAbsent);
  page.is_dirty_ = false;
  return {};
}

bool Pages::lend_zeros(Page& page) {
  assert(page.state_ == State::kAbsent && page.backing.kind == Backing::Kind::kZeros);
  if (!backend_.lend_zeros(address(page))) return false;
  set_state(page, State::kLent);
  enqueue(page, Queue::kLentZeros);
  return true;
}

Status Pages::withdraw_zeros(Page& page) {
  assert(page.queue_ == Queue::kLentZeros && !page.is_pinned());
  EBBTIDE_TRY(vacate(page));
  // The page may have a new owner, which may have read those zeros.
  page.backing.generation = occupancy_of(page).generation;
  return {};
}

void Pages::lend_file(Page& page, Range mapped) {
  assert(page.state_ == State::kAbsent);
  page.backing = {Backing::Kind::kFile, 0, 0, static_cast<std::uint32_t>(mapped.size),
                  mapped.start};
  set_state(page, State::kLent);
}

Status Pages::hand_to_kernel(Page& page) {
  assert(page.state_ == State::kLent && page.backing.kind == Backing::Kind::kFile);
  EBBTIDE_TRY(backend_.hand_to_kernel({address(page), page.backing.bytes}));
  set_state(page, State::kForeign);
  return {};
}

void Pages::mark_split(Page& page, std::uint32_t split) {
  assert(page.state_ == State::kAbsent && page.backing.kind == Backing::Kind::kDisk);
  set_state(page, State::kSplit);
  page.split_index = split;
}

void Pages::mark_clean(Page& page) {
  set_state(page, page.state_);
  page.is_dirty_ = false;
}

void Pages::set_state(Page& page, State state, bool is_writable) {
  page.state_ = state;
  page.is_writable_.store(is_writable, std::memory_order_relaxed);
  ++page.version_;
  if (!is_writable) return;
  page.is_dirty_ = true;
  promises_.note_write(address(page));
}

// Call this after the backend has hidden or parked the page.
void Pages::set_out_of_reach(Page& page, State state) {
  if (!page.is_out_of_reach()) {
    // If the page is free, record an older generation, so that the frame counts as freed data.
    const PageUse seen = occupancy_of(page);
    page.frame_generation_ = seen.generation - (seen.is_free() ? 1 : 0);
  }
  set_state(page, state);
}

void Pages::report_missed_free(Page& page) {
  if (std::exchange(page.missed_free_, false)) occupancy_.report_free_again(index(page));
}

void Pages::add_pin(Page& page) {
  if (page.pins_++ == 0) ++pinned_count_;
}

void Pages::drop_pin(Page& page) {
  assert(page.is_pinned());
  if (--page.pins_ != 0) return;
  --pinned_count_;
  report_missed_free(page);
  if (options_.parks_unpinned && page.state_ == State::kAttached && !page.is_busy_) {
    static_cast<void>(park(page));
  }
  if (page.queue_ == Queue::kPinned) enqueue_as_used(page);
}

bool Pages::wire(Page& page) {
  if (page.is_wired_.exchange(true)) return false;
  ++wired_count_;
  add_pin(page);
  return true;
}

bool Pages::unwire(Page& page) {
  if (!page.is_wired_.exchange(false)) return false;
  --wired_count_;
  drop_pin(page);
  return true;
}

void Pages::begin_busy(Page& page) {
  assert(!page.is_busy_);
  dequeue(page);
  page.is_busy_ = true;
  ++busy_count_;
}

void Pages::end_busy(Page& page) {
  page.is_busy_ = page.is_awaited_ = false;
  --busy_count_;
  report_missed_free(page);
}

void Pages::wait_until_not_busy(const Page& page) {
  while (page.is_busy_) {
    page.is_awaited_ = true;
    wait_for_change();
  }
}

void Pages::wait_until_none_busy() {
  while (busy_count_ != 0) wait_for_change();
}

void Pages::begin_fork() {
  is_forking_ = true;
  wait_until_none_busy();
}

void Pages::end_fork() {
  is_forking_ = false;
  changed_.notify_all();
}

void Pages::forget_other_threads() {
  changed_.forget_waiters();
  for (Page& page : first(pinned_count_ == 0 ? 0 : occupancy_.pages_ever())) {
    // A page that was pinned at the fork is still writable, so it is this process's own already.
    if (page.is_writable()) promises_.note_write(address(page));
    while (page.pins_ > (page.is_wired_ ? 1 : 0)) drop_pin(page);
  }
}

void Pages::wait_for_fork() {
  while (is_forking_) wait_for_change();
}

void Pages::wait_until_usable(const Page& page) {
  while (page.is_busy_ || is_forking_) {
    wait_until_not_busy(page);
    wait_for_fork();
  }
}

}  // namespace ebbtide
