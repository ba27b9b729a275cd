// Work that no touch waits for: reading ahead, writing behind, and giving frames up.
#include "ledger/division.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

void Residency::run_io_thread() {
  const Locked locked(lock_);
  while (!stopping_) {
    if (forking_ || !move_something()) work_.wait(lock_);
  }
}

void Residency::stop_io_threads() {
  const Locked locked(lock_);
  stopping_ = true;
  work_.notify_all();
}

void Residency::do_background_work() {
  const Locked locked(lock_);
  while (!forking_ && move_something()) {
  }
}

void Residency::wake_io_thread() {
  needs_io_threads_.store(true, std::memory_order_relaxed);
  work_.notify_one();
}

// A mover that fails only rests: the touch that needs the work meets the failure, and reports it.
bool Residency::move_something() {
  if (io_threads_rest_until_ != 0 && sys::now() < io_threads_rest_until_) return false;
  bool progress = false;
  Status status = shed(progress);
  if (!progress && table_.size(Queue::kWanted) != 0) {
    if (const std::optional<Frame> frame = frame_without_waiting()) {
      progress = true;
      if (Page* page = table_.oldest(Queue::kWanted)) {
        if (table_.size(Queue::kWanted) > 1 || needs_cleaning()) wake_io_thread();
        ++fetching_;
        status = fill(*page, frame);
        --fetching_;
      } else {
        keep_idle(*frame);  // it had died
      }
    }
  }
  if (!progress && pieces_should_yield() && needs_cleaning()) {
    status = shed_pieces(progress);
  } else if (!progress && needs_room_for_pieces()) {
    status = evict_oldest_piece(progress);  // the credits stay, for the pieces to come
  }
  if (!progress && needs_cleaning()) {
    if (Page* victim = choose_victim(false)) {
      progress = true;
      if (victim->dirty) wake_io_thread();
      status = evict(*victim);
    } else if (busy_pages_ == 0) {
      while (Page* page = table_.oldest(Queue::kWanted)) table_.move(*page, Queue::kNone);
    }
  }
  io_threads_rest_until_ = status.ok() ? 0 : sys::now() + response_time(account_.ledger().totals());
  return progress;
}

bool Residency::needs_cleaning() const {
  if (table_.size(Queue::kLeaving) != 0) return true;
  const std::size_t reserve =
      config_.serves_faults ? std::clamp<std::size_t>(frames() / 12, 1, 8) : 0;
  const std::size_t needed =
      reserve + seeking_ + std::min<std::size_t>(table_.size(Queue::kWanted), 16);
  const std::size_t coming = spare_frames() + table_.size(Queue::kReady) + saving_;
  if (coming >= needed || frames() < table_.size(Queue::kPinned) + credits_ + floor_) return false;
  return leeway() < static_cast<std::int64_t>(needed - coming);
}

// One step towards this process's part of the budget.
Status Residency::shed(bool& progress) {
  if (units_left() < 0) {
    EBBTIDE_TRY(shed_unit(progress));
    if (progress) return {};
  }
  const std::int64_t surplus = -leeway();
  if (surplus > 0 || (spare_frames() != 0 && account_.room() <= 0 && account_.others_are_hungry() &&
                      !is_hungry(row(), sys::now()))) {
    std::optional<Frame> frame = take_spare_frame();
    if (!frame && surplus > 0) frame = take_ready_frame();
    if (frame) {
      progress = true;
      destroy_frame(*frame);
      return {};
    }
    if (surplus > 0 && pieces_should_yield()) {
      EBBTIDE_TRY(shed_pieces(progress));
      if (progress) return {};
    }
    if (Page* victim =
            surplus > static_cast<std::int64_t>(saving_) ? choose_victim(true) : nullptr) {
      progress = true;
      if (surplus > 1) wake_io_thread();
      return evict(*victim);
    }
  }
  if (table_.size(Queue::kFrozen) == 0 || account_.shared_surplus() <= 0) return {};
  for (Page* page = table_.oldest(Queue::kFrozen); page != nullptr; page = table_.newer(*page)) {
    if (page->pins != 0 || policy_.favour().covers(table_.index(*page))) continue;
    const bool is_leaving = account_.ledger().is_leaving(page->share);
    if (is_leaving && page->dirty && !account_.ledger().has_copy(page->share)) {
      continue;  // another holder is writing it
    }
    progress = true;
    // Keeping a frame that another holder has saved would store its contents twice.
    return !is_leaving && thaw(*page) ? Status{} : evict_frozen(*page);
  }
  return {};
}

// Follows what the other holders of our frozen frames have done.
Status Residency::settle_shares() {
  Ledger& ledger = account_.ledger();
  const std::int64_t changes = ledger.totals().share_changes;
  if (changes == share_changes_seen_) return {};
  bool settled = true;
  for (Page* page = table_.oldest(Queue::kFrozen); page != nullptr;) {
    Page& current = *page;
    page = table_.newer(current);
    if (!ledger.is_leaving(current.share)) {
      thaw(current);
    } else if (current.pins != 0 || (current.dirty && !ledger.has_copy(current.share))) {
      settled = thaw(current) && settled;
    } else {
      EBBTIDE_TRY(evict_frozen(current));  // with no transfer, so the lock and the queue stay
    }
  }
  if (settled) share_changes_seen_ = changes;
  return {};
}

Status Residency::rebalance(bool patient) {
  // A caller that is not patient must get to measure again.
  const sys::Nanoseconds deadline = sys::now() + kLongestRound / 10;
  const Locked locked(lock_);
  wait_at_fork();
  collect_frees();
  stop_watching_if_calm();
  answer_full_disk();
  adjust_floor();
  EBBTIDE_TRY(settle_shares());
  if (patient) account_.ledger().wake_all();
  ProgressWatch watch;
  const auto goes_on = [&] {
    return patient ? account_.room() < 0 && is_job_shrinking(watch) : sys::now() < deadline;
  };
  for (bool progress = true; progress && goes_on();) {
    wait_at_fork();
    progress = false;
    if (const Status status = shed(progress); !status.ok()) {
      if (account_.room() >= 0 || !relieve_full_disk(status)) return status;
      wait_at_fork();
      EBBTIDE_TRY(shed(progress));
    }
    if (!progress && patient && busy_pages_ > seeking_ && leeway() < 0) {
      changed_.wait(lock_);
      progress = true;
    }
  }
  if (patient) wait_for_room();
  check_if_due();
  return {};
}

std::size_t Residency::release_spare(std::size_t bytes) {
  const Locked locked(lock_);
  std::size_t released = 0;
  for (; released < bytes; released += table_.page_size()) {
    const std::optional<Frame> frame = take_spare_frame();
    if (!frame) break;
    destroy_frame(*frame);
  }
  return released;
}

void Residency::reap() {
  const Locked locked(lock_);
  account_.ledger().reap(account_.index());
}

}  // namespace ebbtide
