#include "residency/read_ahead.hpp"

namespace ebbtide {

void ReadAhead::request(Page& page) {
  const bool is_evicted = page.state() == State::kAbsent || page.state() == State::kSplit;
  if (!is_evicted || page.is_busy() || page.queue() == Queue::kRequested) return;
  pages_.enqueue(page, Queue::kRequested);
  io_.wake_one();
}

// Each page that is read early takes a frame from the others. So only as many are requested as
// keep the disk busy, in the order of their use.
void ReadAhead::request_by_plan() {
  const std::size_t depth = std::clamp<std::size_t>(frames_.count() / 12, 2, 16);
  const std::size_t horizon = 8 * depth;
  if (unused_pages() >= depth && !give_up_a_guess(horizon + depth)) return;
  policy_.prediction.follower().look_ahead(horizon, [&](Address address, bool is_freed) {
    Page& page = pages_.at(address);
    if (!is_freed && is_worth_reading(page)) request(page);
    return unused_pages() < depth;
  });
}

void ReadAhead::request_run_after(const Page& page) {
  constexpr std::size_t kTouchesUntilWrong = 48;
  const int depth = policy_.replacement.read_ahead(page, frames_.count());
  const int step = depth < 0 ? -1 : 1;
  PageIndex index = pages_.index(page);
  for (int ahead = 0; ahead != depth; ahead += step) {
    if (step > 0 && pages_.occupancy_of(pages_[index]).ends_block) return;
    index += step;
    if (index >= pages_.occupancy().pages_ever()) return;
    if (!is_worth_reading(pages_[index], page.history.is_read_through)) continue;
    if (unused_pages() > frames_.count() / 4 && !give_up_a_guess(kTouchesUntilWrong)) return;
    if (pages_[index].state() == State::kSplit && page.history.is_read_through) {
      policy_.sparse_access.record_needless_split(pages_[index], index);
    }
    request(pages_[index]);
  }
}

Status ReadAhead::read_next(bool& progress) {
  if (pages_.size(Queue::kRequested) == 0) return {};
  const std::optional<Frame> frame = reclaimer_.frame_without_waiting();
  if (!frame) return {};
  progress = true;
  Page* page = pages_.oldest(Queue::kRequested);
  if (page == nullptr) {  // the search for a frame found that the requested pages had been freed
    frames_.keep_idle(*frame);
    return {};
  }
  if (pages_.size(Queue::kRequested) > 1 || reclaimer_.needs_write_behind()) io_.wake_one();
  ++reading_;
  const Status status = loader_.fill(*page, frame);
  --reading_;
  return status;
}

// Those that were requested, and have not been touched yet.
std::size_t ReadAhead::unused_pages() const {
  return pages_.size(Queue::kRequested) + reading_ + pages_.size(Queue::kFetched);
}

bool ReadAhead::is_worth_reading(const Page& page, bool joins_any) const {
  const bool is_wanted_whole = page.state() == State::kSplit
                                   ? joins_any || subpages_.is_wanted_whole(page)
                                   : page.state() == State::kAbsent;
  return is_wanted_whole && !page.is_busy() && page.queue() != Queue::kRequested &&
         page.backing.needs_transfer() && pages_.has_valid_backing(page);
}

// Evicts the oldest page that was read ahead, if it has gone unused for this many touches.
bool ReadAhead::give_up_a_guess(std::size_t touches) {
  Page* oldest = pages_.oldest(Queue::kFetched);
  return oldest != nullptr && !oldest->is_dirty() &&
         policy_.replacement.is_wrong_guess(*oldest, touches) &&
         evictor_.evict(*oldest, false).ok();
}

}  // namespace ebbtide
