// The engine's bookkeeping: states, queues, pins and deaths.
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::open(const ResidencyConfig& config) {
  config_ = config;
  floor_ = config.floor;
  const Range space = backend_.space();
  const std::size_t page_size = backend_.page_size();
  config_.max_subpages =
      backend_.fine() == nullptr ? 0 : std::min(config.max_subpages, PieceTable::kMaxPieces);
  if (!table_.open(space, page_size) || !occupancy_.open(space, page_size) ||
      !idle_.grow(space.size / page_size) || !prediction_.open(space, page_size) ||
      (config_.max_subpages != 0 && !pieces_.open(page_size / config_.subpage_size))) {
    return {Failure::kMapping, ENOMEM};
  }
  EBBTIDE_TRY(tiers_.open(config.host_cache));
  EBBTIDE_TRY(account_.open());
  publish_pins();
  return {};
}

ResidencyStats Residency::stats() {
  const Locked locked(lock_);
  collect_frees();
  const std::size_t page = table_.page_size();
  return {.frame_bytes = (frames() - credits_ + frozen_pages_) * page +
                         resident_pieces_ * config_.subpage_size,
          .spare_bytes = spare_frames() * page,
          .pinned_bytes = pinned_pages_ * page,
          .cached_bytes = tiers_.cached_bytes(),
          .touches = touches_};
}

bool Residency::has_contents(const Page& page) const {
  return page.home.is_borrowed() ||
         (page.home.kind != Backing::Kind::kNone && page.home.life == use(page).life);
}

// Whether its frame holds nothing of use: the page has died since anybody could reach it.
bool Residency::is_garbage(const Page& page) const {
  return page.is_out_of_reach() && !page.home.is_borrowed() && page.frame_life != use(page).life;
}

std::size_t Residency::spare_frames() const { return idle_count_ + table_.size(Queue::kDead); }

// Puts a page that has a frame in `queue`, unless it is frozen or pinned.
void Residency::file(Page& page, Queue queue) {
  if (page.frozen) {
    if (page.queue != Queue::kFrozen) table_.move(page, Queue::kFrozen);
  } else {
    table_.move(page, page.pins != 0 ? Queue::kPinned : queue);
  }
}

void Residency::file_as_used(Page& page) {
  if (use(page).is_free() || is_garbage(page)) {
    file(page, Queue::kDead);
  } else if (config_.serves_faults && page.state == State::kAttached) {
    file(page, Queue::kOpen);
  } else {
    file(page, page.hot ? Queue::kHot : Queue::kProbation);
  }
}

void Residency::set_state(Page& page, State state, bool writable) {
  page.state = state;
  page.writable.store(writable, std::memory_order_relaxed);
  ++page.version;
  if (writable) promises_.note_write(table_.address(page));
}

// Once the backend has put it so.
void Residency::set_out_of_reach(Page& page, State state) {
  if (!page.is_out_of_reach()) {
    const PageUse seen = use(page);
    page.frame_life = seen.life - (seen.is_free() ? 1 : 0);
  }
  set_state(page, state);
}

// The frame now is the only copy. Its slot is given up at once, which keeps the file small.
void Residency::soil(Page& page) {
  page.dirty = true;
  if (page.home.kind != Backing::Kind::kCaller) tiers_.release(page.home);
}

void Residency::wait_until_idle(Page& page) {
  while (page.busy) changed_.wait(lock_);
}

// A fork waits for the busy pages; work that would make more waits here for the fork.
void Residency::wait_at_fork() {
  while (forking_) changed_.wait(lock_);
}

void Residency::collect_frees() {
  occupancy_.collect_frees([&](PageIndex index) {
    Page& page = table_[index];
    page.missed_free = page.busy || page.pins != 0;
    if (page.missed_free || page.home.is_borrowed()) return;
    if (page.state == State::kAbsent) {
      if (has_contents(page)) return;
      tiers_.release(page.home);
      table_.move(page, Queue::kNone);
    } else if (page.state == State::kSplit) {
      drop_pieces_if_dead(page);
    } else if (page.frozen) {
      if (use(page).is_free() && park(page).ok() && use(page).is_free())
        static_cast<void>(empty(page));
    } else if (page.has_frame() && (use(page).is_free() || is_garbage(page))) {
      // Its next owner's first touch must be seen.
      if (is_watching() && config_.serves_faults) static_cast<void>(hide(page));
      soil(page);
      file(page, Queue::kDead);
    }
  });
}

// For a page that has stopped being busy or pinned.
void Residency::recall_missed_free(Page& page) {
  if (std::exchange(page.missed_free, false)) occupancy_.announce_again(table_.index(page));
}

void Residency::add_pin(Page& page) {
  if (page.pins++ == 0) ++pinned_pages_;
}

void Residency::drop_pin(Page& page) {
  if (--page.pins != 0) return;
  --pinned_pages_;
  recall_missed_free(page);
  if (config_.parks_unpinned && page.state == State::kAttached && !page.busy) {
    static_cast<void>(park(page));
  }
  if (page.queue == Queue::kPinned) file_as_used(page);
}

void Residency::publish_pins() { account_.set_fixed(pinned_pages_ + floor_); }

// The floors of many processes would add up to more than the budget.
void Residency::adjust_floor() {
  const auto most = static_cast<std::int64_t>(config_.floor);
  floor_ = std::clamp(account_.even_part(), most / 2, most);
  publish_pins();
}

}  // namespace ebbtide
