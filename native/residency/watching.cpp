// Seeing touches, and reading ahead of them. While everything fits no page is closed, so the
// program runs without faults; watching begins with the first eviction.
#include "residency/residency.hpp"

namespace ebbtide {

void Residency::watch() {
  const Locked locked(lock_);
  start_watching();
}

Status Residency::start_prediction(const char* path, bool tracing) {
  const Locked locked(lock_);
  if (prediction_.is_started()) return {};
  Journal& journal = prediction_.journal();
  EBBTIDE_TRY(path == nullptr ? journal.open_private() : journal.open(path, account_.index()));
  prediction_.start(tracing);
  prediction_.want_plans(is_pressed_);
  return {};
}

void Residency::start_watching() {
  last_pressure_ = sys::now();
  if (!std::exchange(is_pressed_, true)) prediction_.want_plans(true);
}

void Residency::stop_watching_if_calm() {
  constexpr sys::Nanoseconds kCalm = 30 * sys::kSecond;
  if (!is_pressed_ || sys::now() - last_pressure_ < kCalm) return;
  is_pressed_ = false;
  prediction_.want_plans(false);
  prediction_.follower().follow({});
}

// For each touch that opens or pins a page, before it is brought in.
void Residency::notice(Page& page, Address address, Access access, bool is_sparse) {
  ++touches_;
  const bool is_in_use = page.busy || (page.has_frame() ? !is_garbage(page) : has_contents(page));
  policy_.touch(page, is_in_use, loose_frames(), is_sparse);
  if (!is_watching()) return;
  note_pace(page, address, is_sparse);
  const EventKind kind = access == Access::kWrite ? EventKind::kWrite : EventKind::kRead;
  const bool foreseen = prediction_.touched(kind, address, is_in_use);
  while (Page* oldest = policy_.next_to_close()) {
    if (oldest == &page || !hide(*oldest).ok()) break;
    file_as_used(*oldest);
  }
  if (!has_evicted_) return;
  if (prediction_.follower().is_trusted()) read_ahead_by_plan();
  if (!foreseen && config_.serves_faults) read_ahead_of(page);
}

// Takes an attached page out of the program's reach, at a third of the cost of parking it.
Status Residency::hide(Page& page) {
  if (page.state != State::kAttached) return {};
  EBBTIDE_TRY(backend_.protect(page.frame, table_.address(page), Access::kNone));
  set_out_of_reach(page, State::kHidden);
  return {};
}

std::size_t Residency::pages_read_ahead() const {
  return table_.size(Queue::kFetched) + table_.size(Queue::kWanted) + fetching_;
}

bool Residency::is_worth_reading(const Page& page) const {
  return page.state == State::kAbsent && !page.busy && page.queue != Queue::kWanted &&
         page.home.needs_transfer() && has_contents(page);
}

// Makes room among the pages read ahead, if the oldest was a wrong guess.
bool Residency::give_up_a_guess(std::size_t patience) {
  Page* oldest = table_.oldest(Queue::kFetched);
  return oldest != nullptr && !oldest->dirty && policy_.is_stale(*oldest, patience) &&
         evict(*oldest).ok();
}

// In the order of their deadlines. Each page read early takes a frame from the rest, so only as
// many are under way as keep the disk busy.
void Residency::read_ahead_by_plan() {
  const std::size_t depth = std::clamp<std::size_t>(frames() / 12, 2, 16);
  const std::size_t horizon = 8 * depth;
  if (pages_read_ahead() >= depth && !give_up_a_guess(horizon + depth)) return;
  prediction_.follower().look_ahead(horizon, [&](Address address, bool is_freed) {
    Page& page = table_.at(address);
    if (!is_freed && is_worth_reading(page)) want(page);
    return pages_read_ahead() < depth;
  });
}

void Residency::read_ahead_of(const Page& page) {
  constexpr std::size_t kPatience = 48;
  const int depth = policy_.read_ahead(page, frames());
  const int step = depth < 0 ? -1 : 1;
  PageIndex index = table_.index(page);
  for (int ahead = 0; ahead != depth; ahead += step) {
    if (step > 0 && occupancy_.use(index).ends_block) return;
    index += step;
    if (index >= occupancy_.pages_ever()) return;
    if (!is_worth_reading(table_[index])) continue;
    if (pages_read_ahead() > frames() / 4 && !give_up_a_guess(kPatience)) return;
    want(table_[index]);
  }
}

void Residency::want(Page& page) {
  if (page.state != State::kAbsent || page.busy || page.queue == Queue::kWanted) return;
  table_.move(page, Queue::kWanted);
  wake_io_thread();
}

}  // namespace ebbtide
