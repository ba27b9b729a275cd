// Calls that say what pages hold, or where it belongs.
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::zero(Range range) {
  prediction_.trace(EventKind::kZero, range);
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    wait_until_idle(page);
    const Range part = range.overlap(table_.range(page));
    const bool is_zeros = page.home.kind == Backing::Kind::kZeros && !page.has_frame();
    // Garbage may as well be zeros, so the rest of the page does not matter.
    const bool is_unused = page.state == State::kAbsent && !has_contents(page);
    const bool is_whole = part.size == table_.page_size() && page.pins == 0 &&
                          page.home.kind != Backing::Kind::kCaller;
    if (is_zeros || is_unused || is_whole) {
      if (!is_zeros) EBBTIDE_TRY(empty(page));
      page.home = {Backing::Kind::kZeros, use(page).life, 0, 0, 0};
      continue;
    }
    add_pin(page);
    Status status = bring(page, Access::kWrite);
    if (status.ok()) {
      const Unlocked unlocked(lock_);
      status = backend_.clear(part);
    }
    drop_pin(page);
    EBBTIDE_TRY(status);
  }
  return {};
}

Status Residency::discard(Range range) {
  prediction_.trace(EventKind::kDiscard, range);
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    wait_until_idle(page);
    if (page.wired.exchange(false)) {
      --wired_pages_;
      drop_pin(page);
      publish_pins();
      // The program may have locked, protected or registered the frame: it is never used again.
      if (page.state == State::kAttached) {
        EBBTIDE_TRY(backend_.vacate(table_.address(page)));
        destroy_frame(take_frame(page));
      }
    }
    EBBTIDE_TRY(empty(page));
  }
  return {};
}

// Takes a page that is not busy to absent, with no home.
Status Residency::empty(Page& page) {
  if (page.has_frame()) {
    EBBTIDE_TRY(park(page));
    if (page.frozen) {
      drop_frozen_frame(page);
    } else {
      keep_idle(page.frame);
    }
  } else if (page.state == State::kSplit) {
    EBBTIDE_TRY(drop_pieces(page));
  } else if (page.state != State::kAbsent) {
    EBBTIDE_TRY(backend_.vacate(table_.address(page)));
  }
  static_cast<void>(take_frame(page));
  tiers_.release(page.home);
  return {};
}

Status Residency::empty_at_once(Range range) {
  while (std::ranges::any_of(table_.under(range), &Page::busy)) changed_.wait(lock_);
  for (Page& page : table_.under(range)) EBBTIDE_TRY(empty(page));
  return {};
}

void Residency::lend_file(Range range) {
  prediction_.trace(EventKind::kMapFile, range);
  for (Page& page : table_.under(range)) {
    const Range part = range.overlap(table_.range(page));
    page.home = {Backing::Kind::kFile, 0, 0, static_cast<std::uint32_t>(part.size), part.start};
    set_state(page, State::kLent);
  }
}

Status Residency::adopt(Range range, std::byte* home) {
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    wait_until_idle(page);
    EBBTIDE_TRY(empty(page));
    const Range part = range.overlap(table_.range(page));
    page.home = {Backing::Kind::kCaller, 0, 0, static_cast<std::uint32_t>(part.size),
                 address_of(home) + (part.start - range.start)};
  }
  return {};
}

Status Residency::write_back(Range range) {
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    wait_until_idle(page);
    if (!page.dirty || page.home.kind != Backing::Kind::kCaller) continue;
    if (page.pins != 0) return {Failure::kNoRoom};
    EBBTIDE_TRY(park(page));
    const Status saved = save(page);
    file_as_used(page);
    EBBTIDE_TRY(saved);
  }
  return {};
}

std::optional<bool> Residency::is_dirty_if_pinned(Address address) {
  const Locked locked(lock_);
  const Page& page = table_.at(address);
  return page.pins != 0 ? std::optional(page.dirty) : std::nullopt;
}

Status Residency::set_dirty(Address address, bool dirty) {
  const Locked locked(lock_);
  Page& page = table_.at(address);
  if (dirty) return bring(page, Access::kWrite);
  wait_until_idle(page);
  set_state(page, page.state);
  page.dirty = false;
  return {};
}

Status Residency::offload(Range range) {
  const Locked locked(lock_);
  const auto can_go = [](const Page& page) {
    return page.has_frame() && !page.busy && page.pins == 0;
  };
  for (Page& page : table_.under(range)) {
    if (page.queue == Queue::kWanted && page.pins == 0) table_.move(page, Queue::kNone);
    if (can_go(page) && page.dirty) file(page, Queue::kLeaving);
  }
  if (table_.size(Queue::kLeaving) > 1) wake_io_thread();
  for (Page& page : table_.under(range)) {
    while (page.busy || forking_) changed_.wait(lock_);
    if (can_go(page) && page.queue != Queue::kReady) EBBTIDE_TRY(evict(page));
    if (page.queue == Queue::kReady) keep_idle(take_frame(page));
  }
  return {};
}

void Residency::offload_all() {
  const Locked locked(lock_);
  for (const Queue queue :
       {Queue::kOpen, Queue::kHot, Queue::kProbation, Queue::kChosen, Queue::kFetched}) {
    for (std::size_t left = table_.size(queue); left != 0; --left) {
      wait_at_fork();
      Page* page = table_.oldest(queue);
      if (page == nullptr || !evict(*page).ok()) break;
    }
  }
  while (const std::optional<Frame> frame = take_ready_frame()) keep_idle(*frame);
}

std::size_t Residency::resident_bytes(Range range) {
  const Locked locked(lock_);
  std::size_t bytes = 0;
  for (const Page& page : table_.under(range)) {
    const bool evicted = page.queue == Queue::kReady || (page.busy && !page.frozen);
    if (page.state != State::kAbsent && !evicted) bytes += range.overlap(table_.range(page)).size;
  }
  return bytes;
}

bool Residency::shows_file(Address address) {
  const Locked locked(lock_);
  Page& page = table_.at(address);
  wait_until_idle(page);
  return page.home.kind == Backing::Kind::kFile;
}

}  // namespace ebbtide
