// The calls by which an owner says what pages hold, or where their contents belong.
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::zero(Range range) {
  policy.prediction.trace(EventKind::kZero, range);
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_usable(page);
    const Range part = range.overlap(pages.range(page));
    const bool is_zeros = page.backing.kind == Backing::Kind::kZeros && !page.has_frame();
    // The rest of such a page is undefined, so it may as well be zeros too.
    const bool is_undefined = page.state() == State::kAbsent && !pages.has_valid_backing(page);
    const bool is_whole = part.size == pages.page_size() && !page.is_pinned() &&
                          page.backing.kind != Backing::Kind::kCaller;
    if (is_zeros || is_undefined || is_whole) {
      if (!is_zeros) EBBTIDE_TRY(evictor.discard(page));
      page.backing = {Backing::Kind::kZeros, pages.occupancy_of(page).generation, 0, 0, 0};
      continue;
    }
    bool is_done = false;
    EBBTIDE_TRY(zero_without_loading(page, part, is_done));
    if (is_done) continue;
    pages.add_pin(page);
    backend.begin_batch();  // another thread's batch may have left the page without access
    Status status = loader.make_accessible(page, Access::kWrite);
    if (const Status ended = backend.end_batch(); status.ok()) status = ended;
    if (status.ok()) {
      const Unlocked unlocked(pages.lock());
      status = backend.clear(part);
    }
    pages.drop_pin(page);
    EBBTIDE_TRY(status);
  }
  return {};
}

// Allocators give back parts of pages that they have long left alone, and calloc() takes such
// parts.
Status Residency::zero_without_loading(Page& page, Range part, bool& is_done) {
  if (config.serves_faults && page.state() == State::kSplit) {
    return subpage_faults.zero(page, part, is_done);
  }
  is_done =
      config.serves_faults && page.state() == State::kAbsent && storage.zero_in_slot(page, part);
  if (is_done) pages.promises().note_write(part.start);
  return {};
}

Status Residency::discard(Range range) {
  policy.prediction.trace(EventKind::kDiscard, range);
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_not_busy(page);
    if (pages.unwire(page)) {
      frames.publish_fixed_frames();
      // The program may have locked, protected or registered this frame, so it is not reused.
      if (page.state() == State::kAttached && !page.is_fork_shared()) {
        EBBTIDE_TRY(pages.vacate(page));
        frames.destroy(page.frame());
      }
    }
    EBBTIDE_TRY(evictor.discard(page));
  }
  return {};
}

Status Residency::adopt(Range range, std::byte* memory) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_not_busy(page);
    EBBTIDE_TRY(evictor.discard(page));
    const Range part = range.overlap(pages.range(page));
    page.backing = {Backing::Kind::kCaller, 0, 0, static_cast<std::uint32_t>(part.size),
                    address_of(memory) + (part.start - range.start)};
  }
  return {};
}

Status Residency::adopt(Address page, ScatteredMemory& memory) {
  const Locked locked(pages.lock());
  Page& adopted = pages.at(page);
  pages.wait_until_not_busy(adopted);
  EBBTIDE_TRY(evictor.discard(adopted));
  adopted.backing = {Backing::Kind::kCaller, 0, 0, 0, address_of(&memory)};
  adopted.backing.is_scattered = true;
  return {};
}

Status Residency::write_back(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_not_busy(page);
    if (!page.is_dirty() || page.backing.kind != Backing::Kind::kCaller) continue;
    if (page.is_pinned()) return {Failure::kNoRoom};
    EBBTIDE_TRY(pages.park(page));
    const Status saved = storage.save(page);
    pages.enqueue_as_used(page);
    EBBTIDE_TRY(saved);
  }
  return {};
}

Status Residency::save(Range range) {
  const Locked locked(pages.lock());
  Status left_out;
  for (Page& page : pages.under(range)) {
    pages.wait_until_not_busy(page);
    if (!page.is_dirty() || pages.frame_holds_freed_data(page)) continue;
    if (page.is_pinned()) {
      left_out = {Failure::kNoRoom};
      continue;
    }
    EBBTIDE_TRY(pages.park(page));
    const Status saved = storage.save(page);
    if (saved.ok()) pages.record_backing_generation(page);
    pages.enqueue_as_used(page);
    EBBTIDE_TRY(saved);
  }
  return left_out;
}

std::optional<bool> Residency::is_dirty_if_pinned(Address address) {
  const Locked locked(pages.lock());
  const Page& page = pages.at(address);
  return page.is_pinned() ? std::optional(page.is_dirty()) : std::nullopt;
}

Status Residency::set_dirty(Address address, bool dirty) {
  const Locked locked(pages.lock());
  Page& page = pages.at(address);
  if (dirty) return loader.make_accessible(page, Access::kWrite);
  pages.wait_until_not_busy(page);
  pages.mark_clean(page);
  return {};
}

Status Residency::offload(Range range) {
  const Locked locked(pages.lock());
  const auto can_go = [](const Page& page) {
    return page.has_frame() && !page.is_busy() && !page.is_pinned();
  };
  // The I/O threads save the later pages while this thread saves the first.
  for (Page& page : pages.under(range)) {
    if (page.queue() == Queue::kRequested && !page.is_pinned()) pages.dequeue(page);
    page.stays_once_saved = false;
    if (can_go(page) && page.is_dirty()) pages.enqueue(page, Queue::kOffloading);
  }
  if (pages.size(Queue::kOffloading) > 1) io_signal.wake_one();
  Status status;
  backend.begin_batch();
  for (Page& page : pages.under(range)) {
    pages.wait_until_usable(page);
    if (can_go(page) && page.queue() != Queue::kReady) status = evictor.evict(page);
    if (!status.ok()) break;
    if (page.queue() == Queue::kReady) frames.keep_idle(pages.take_frame(page));
  }
  const Status ended = backend.end_batch();
  return status.ok() ? ended : status;
}

void Residency::offload_all() {
  const Locked locked(pages.lock());
  for (const Queue queue : kEvictableQueues) {
    for (std::size_t left = pages.size(queue); left != 0; --left) {
      pages.wait_for_fork();
      Page* page = pages.oldest(queue);
      if (page == nullptr || !evictor.evict(*page).ok()) break;
    }
  }
  while (const std::optional<Frame> frame = frames.take_ready()) frames.keep_idle(*frame);
}

Status Residency::evict_soon(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    page.stays_once_saved = false;
    if (std::ranges::count(kEvictableQueues, page.queue()) == 0 || page.is_pinned()) continue;
    if (page.is_dirty()) {
      pages.enqueue(page, Queue::kOffloading);
      io_signal.wake_one();
    } else {
      EBBTIDE_TRY(evictor.evict(page, false));
    }
  }
  return {};
}

void Residency::save_soon(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    if (std::ranges::count(kEvictableQueues, page.queue()) == 0 || !page.is_dirty()) continue;
    page.stays_once_saved = true;
    pages.enqueue(page, Queue::kOffloading);
    io_signal.wake_one();
  }
}

std::size_t Residency::resident_bytes(Range range) {
  const Locked locked(pages.lock());
  std::size_t bytes = 0;
  for (const Page& page : pages.under(range)) {
    const bool is_evicted = page.state() == State::kAbsent || page.queue() == Queue::kReady ||
                            (page.is_busy() && !page.is_fork_shared());
    if (!is_evicted) bytes += range.overlap(pages.range(page)).size;
  }
  return bytes;
}

bool Residency::shows_file(Address address) {
  const Locked locked(pages.lock());
  const Page& page = pages.at(address);
  if (page.state() == State::kSplit) return false;  // waiting would hold up its other subpages
  pages.wait_until_not_busy(page);
  return page.backing.kind == Backing::Kind::kFile;
}

}  // namespace ebbtide
