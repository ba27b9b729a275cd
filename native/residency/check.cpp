// The engine's invariants, checked by tests and, on request, inside real jobs.
#include "residency/residency.hpp"

namespace ebbtide {

const char* Residency::check() {
  const Locked locked(lock_);
  while (busy_pages_ != 0) changed_.wait(lock_);
  return find_fault();
}

void Residency::keep_checking(void (*on_verdict)(const char*)) {
  const Locked locked(lock_);
  on_verdict_ = on_verdict;
}

// A check visits every page, so a larger table is checked less often.
void Residency::check_if_due() {
  if (on_verdict_ == nullptr || ++calls_since_check_ < occupancy_.pages_ever() / 4096) return;
  if (busy_pages_ != 0 || forking_) return;
  calls_since_check_ = 0;
  on_verdict_(find_fault());
}

// No page is busy.
const char* Residency::find_fault() {
  std::size_t owned = idle_count_ + credits_, pinned = 0, queued = 0, pieces = 0;
  for (const Page& page : table_.first(occupancy_.pages_ever())) {
    const bool queue_has_frames = page.queue != Queue::kNone && page.queue <= Queue::kFrozen;
    if (page.has_frame() != queue_has_frames) return "a page is in the wrong kind of queue";
    if (page.frozen != (page.queue == Queue::kFrozen)) return "a frozen page is astray";
    if (page.has_frame() && !page.frozen && (page.pins != 0) != (page.queue == Queue::kPinned)) {
      return "a pinned page can be evicted, or a loose one cannot";
    }
    if (page.writable && (!page.dirty || page.frozen)) return "a write would go unnoticed";
    if (page.queue == Queue::kReady && page.dirty) return "a dirty page is ready to be dropped";
    if (page.has_frame() && !page.dirty && page.home.kind == Backing::Kind::kNone) {
      return "a clean page has no home";
    }
    if (page.state == State::kSplit) {
      if (page.home.kind != Backing::Kind::kDisk) return "a split page has no slot";
      pieces += std::ranges::count_if(pieces_.of(page.split), [](const Piece& piece) {
        return piece.state != Piece::State::kAbsent;
      });
    }
    owned += page.has_frame() && !page.frozen ? 1 : 0;
    pinned += page.pins != 0 ? 1 : 0;
    queued += page.queue != Queue::kNone ? 1 : 0;
  }
  for (int queue = 1; queue < static_cast<int>(Queue::kCount); ++queue) {
    for (Page* page = table_.oldest(static_cast<Queue>(queue)); page; page = table_.newer(*page)) {
      if (page->queue != static_cast<Queue>(queue) || queued-- == 0) return "a queue is tangled";
    }
  }
  if (queued != 0) return "a queue has lost a page";
  if (pieces != resident_pieces_ || pieces > piece_capacity(credits_)) return "a piece is unpaid";
  if (owned != frames()) return "the account does not match the frames";
  return pinned == pinned_pages_ ? nullptr : "the pins do not add up";
}

}  // namespace ebbtide
