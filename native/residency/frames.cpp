// Where frames come from, cheapest first: idle ones, dead pages', new ones, evicted pages'.
#include "residency/residency.hpp"

namespace ebbtide {

// For a busy page. May release the lock.
Status Residency::obtain_frame(Frame& frame) {
  // Other threads and processes may take the room that a round makes on a full disk.
  constexpr int kMaxFullDiskRounds = 32;
  int failures = 0, rounds = 0;
  Status failure;
  ++seeking_;
  if (loose_frames() < config_.floor) adjust_floor();
  while (failures < kAttempts) {
    const bool below_floor = loose_frames() < floor_;
    std::optional<Frame> found = take_spare_frame();
    if (!found && create_frame(frame, false).ok()) found = frame;
    // Unpageable memory may have grown since the blocks were admitted. The headroom is for that.
    const JobSettings& settings = account_.ledger().settings();
    const std::int64_t overdraft =
        rounds > 2 ? account_.ledger().headroom() / 4 / settings.page_size : 0;
    const bool cannot_evict = rounds != 0 && account_.room() + overdraft > 0;
    if (!found && (below_floor || cannot_evict) && create_frame(frame, true).ok()) found = frame;
    if (!found) found = take_ready_frame();
    if (found) {
      --seeking_;
      frame = *found;
      return {};
    }
    wake_io_thread();
    if (bool progress = false; pieces_should_yield()) {
      if (const Status shed = shed_pieces(progress); !shed.ok()) {
        failure = shed;
        ++failures;
      }
      if (progress) continue;
    }
    const bool frames_in_motion = busy_pages_ > seeking_;
    Page* victim = saving_ < seeking_ ? choose_victim(!frames_in_motion) : nullptr;
    if (victim != nullptr) {
      if (const Status evicted = evict(*victim); !evicted.ok()) {
        failure = evicted;
        if (rounds < kMaxFullDiskRounds && relieve_full_disk(evicted)) {
          ++rounds;
        } else {
          ++failures;
        }
      }
    } else if (frames_in_motion) {
      changed_.wait(lock_);
    } else {
      failure = create_frame(frame, true);  // all is pinned, and the caller's limit allowed that
      break;
    }
  }
  --seeking_;
  return failure;
}

std::optional<Frame> Residency::take_spare_frame() {
  collect_frees();
  while (idle_count_ == 0) {
    Page* page = table_.oldest(Queue::kDead);
    if (page == nullptr) return std::nullopt;
    if ((use(*page).is_free() || is_garbage(*page)) && park(*page).ok() && is_garbage(*page)) {
      tiers_.release(page->home);
      return take_frame(*page);
    }
    page->hot = true;
    const bool is_open = config_.serves_faults && page->state == State::kAttached;
    file(*page, is_open ? Queue::kOpen : Queue::kHot);
  }
  return idle_[--idle_count_];
}

std::optional<Frame> Residency::take_ready_frame() {
  Page* page = table_.oldest(Queue::kReady);
  if (page == nullptr) return std::nullopt;
  return take_frame(*page);
}

std::optional<Frame> Residency::frame_without_waiting() {
  if (const std::optional<Frame> spare = take_spare_frame()) return spare;
  if (Frame frame = 0; create_frame(frame, false).ok()) return frame;
  return table_.size(Queue::kReady) > seeking_ ? take_ready_frame() : std::nullopt;
}

std::int64_t Residency::leeway() const {
  // Pieces give way to frames when mappings are short, so they do not count here.
  const auto whole = static_cast<std::int64_t>(mapped_units() - resident_pieces_);
  const std::int64_t allowed =
      std::min(account_.leeway(), static_cast<std::int64_t>(max_units_ + pinned_pages_) - whole);
  if (config_.ceiling == SIZE_MAX) return allowed;
  return std::min(allowed, static_cast<std::int64_t>(config_.ceiling + pinned_pages_ - frames()));
}

// A forced frame may overdraw the budget, and may release the lock to wait for room.
Status Residency::create_frame(Frame& frame, bool forced) {
  if (forced) {
    // A frame that does not exist yet must not count as one, or measurements would miss as much.
    const auto bytes = static_cast<std::int64_t>(table_.page_size());
    row().claimed_bytes += bytes;
    wait_for_room();
    account_.take();
    row().claimed_bytes -= bytes;
    raise_to(account_.ledger().totals().peak_counted_bytes, account_.ledger().counted_bytes());
  } else if (leeway() <= 0 || !account_.try_take()) {
    account_.hunger();
    return {Failure::kNoRoom};
  }
  const Status status = backend_.create_frame(frame);
  if (!status.ok()) account_.give_back();
  return status;
}

void Residency::destroy_frame(Frame frame) {
  backend_.destroy_frame(frame);
  account_.give_back();
}

// From a parked page.
Frame Residency::take_frame(Page& page) {
  table_.move(page, Queue::kNone);
  set_state(page, State::kAbsent);
  page.dirty = false;
  return page.frame;
}

bool Residency::is_job_shrinking(ProgressWatch& watch) const {
  const Ledger& ledger = account_.ledger();
  return watch.is_falling(ledger.resident_bytes(), sys::now(), patience(ledger.totals()));
}

// Lasts while the other processes give up frames. If they stop, the job goes over its budget and
// that is reported, whereas waiting for ever would be a hang.
void Residency::wait_for_room() {
  Ledger& ledger = account_.ledger();
  ProgressWatch watch;
  sys::Nanoseconds pause = kLongestRound / 128;
  while (account_.room() < 0 && sys::now() >= next_wait_at_) {
    ledger.reap(account_.index());
    if (!account_.others_will_shrink()) return;
    if (!is_job_shrinking(watch)) next_wait_at_ = sys::now() + patience(ledger.totals());
    ledger.wake_all();
    const Unlocked unlocked(lock_);
    sys::sleep(pause);
    pause = std::min(2 * pause, kLongestRound / 8);  // many processes may be waiting
  }
}

}  // namespace ebbtide
