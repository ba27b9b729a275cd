#include "residency/reclaimer.hpp"

#include "ledger/division.hpp"

namespace ebbtide {

Status Reclaimer::obtain_frame(Frame& frame) {
  // Other threads and processes may take the room that a round makes on a full disk.
  constexpr int kMaxFullDiskRounds = 32;
  int failures = 0, full_disk_rounds = 0;
  Status failure;
  ++threads_needing_frames_;
  if (frames_.evictable() < config_.floor) frames_.adjust_floor();
  while (failures < kAttempts) {
    if (const std::optional<Frame> found = find_frame(full_disk_rounds)) {
      frame = *found;
      failure = {};
      break;
    }
    io_.wake_one();
    if (bool progress = false; room_.should_yield()) {
      // After a failure, a whole page may still be able to go.
      if (saver_.shed(progress).ok() && progress) continue;
    }
    const bool has_transfers = pages_.busy_count() > threads_needing_frames_;
    if (Page* victim =
            evictor_.saving() < threads_needing_frames_ ? choose_victim(!has_transfers) : nullptr) {
      const Status evicted = evictor_.evict(*victim);
      if (evicted.ok()) continue;
      failure = evicted;
      const bool is_relieved = full_disk_rounds < kMaxFullDiskRounds && relieve_full_disk(evicted);
      ++(is_relieved ? full_disk_rounds : failures);
    } else if (has_transfers) {
      pages_.wait_for_change();
    } else {
      // Everything is pinned, and the owner's limit on pins has allowed that.
      failure = frames_.force_create(frame);
      break;
    }
  }
  --threads_needing_frames_;
  return failure;
}

// Evicts nothing.
std::optional<Frame> Reclaimer::find_frame(int full_disk_rounds) {
  const bool is_below_floor = frames_.evictable() < frames_.floor();
  if (backend_.moves_frames_slowly() && frames_.allowance() > 0) {
    if (const std::optional<Frame> idle = frames_.take_idle()) return idle;
    if (const std::optional<Frame> created = frames_.try_create()) return created;
  }
  if (const std::optional<Frame> spare = evictor_.take_spare_frame()) return spare;
  if (const std::optional<Frame> created = frames_.try_create()) return created;
  // With the disk full, any room in the job will do. If there is none, unpageable memory has grown
  // since the blocks were admitted, and that is what the headroom is for.
  const Ledger& ledger = account_.ledger();
  const std::int64_t overdraft =
      full_disk_rounds > 2 ? ledger.headroom() / 4 / ledger.settings().page_size : 0;
  const bool may_grow_instead = full_disk_rounds != 0 && account_.job_frames_left() + overdraft > 0;
  if (Frame frame = 0; (is_below_floor || may_grow_instead) && frames_.force_create(frame).ok()) {
    return frame;
  }
  return frames_.take_ready();
}

std::optional<Frame> Reclaimer::frame_without_waiting() {
  if (const std::optional<Frame> spare = evictor_.take_spare_frame()) return spare;
  if (const std::optional<Frame> created = frames_.try_create()) return created;
  return pages_.size(Queue::kReady) > threads_needing_frames_ ? frames_.take_ready() : std::nullopt;
}

Status Reclaimer::make_room_for_subpages() {
  if (room_.may_take_frame()) {
    if (const std::optional<Frame> frame = frame_without_waiting()) {
      frames_.convert_to_subpage_frame(*frame);
      return {};
    }
    if (Page* victim = choose_victim(true)) return evictor_.evict(*victim);
  }
  bool progress = false;
  EBBTIDE_TRY(saver_.make_room(progress));
  if (progress) return {};
  if (pages_.busy_count() != 0) {
    pages_.wait_for_change();
  } else {
    frames_.force_subpage_frame();  // everything else is pinned
  }
  return {};
}

// A private frame is cheap to give up now. Once it is shared, every holder must evict it.
void Reclaimer::make_room_for_fork(std::int64_t frames) {
  while (true) {
    std::optional<Frame> frame = evictor_.take_spare_frame();
    if (!frame) frame = frames_.take_ready();
    if (frame) {
      frames_.destroy(*frame);
      continue;
    }
    Page* victim = pages_.oldest(Queue::kFetched);
    if (victim == nullptr && account_.job_frames_left() < frames) victim = choose_victim(true);
    if (victim == nullptr || !evictor_.evict(*victim).ok()) return;
  }
}

bool Reclaimer::needs_write_behind() const {
  if (pages_.size(Queue::kOffloading) != 0) return true;
  const std::size_t reserve =
      config_.serves_faults ? std::clamp<std::size_t>(frames_.count() / 12, 1, 8) : 0;
  const std::size_t needed =
      reserve + threads_needing_frames_ + std::min<std::size_t>(pages_.size(Queue::kRequested), 16);
  const std::size_t coming = frames_.spare() + pages_.size(Queue::kReady) + evictor_.saving();
  if (coming >= needed || frames_.evictable() < frames_.floor()) return false;
  return frames_.allowance() < static_cast<std::int64_t>(needed - coming);
}

Status Reclaimer::write_behind(bool& progress) {
  if (saver_.needs_sweep()) EBBTIDE_TRY(saver_.sweep(progress));
  if (progress) return {};
  Status status;
  if (room_.should_yield() && needs_write_behind()) {
    status = saver_.shed(progress);
  } else if (saver_.needs_write_behind()) {
    status = saver_.make_room(progress);  // their frames stay, for the subpages to come
  }
  if (progress || !needs_write_behind()) return status;
  if (Page* victim = choose_victim(false)) {
    progress = true;
    if (victim->is_dirty()) io_.wake_one();
    return evictor_.evict(*victim);
  }
  // No frame will come for the pages that are to be read ahead.
  if (pages_.busy_count() == 0) {
    pages_.for_each_in(Queue::kRequested, [&](Page& page) { pages_.dequeue(page); });
  }
  return status;
}

Status Reclaimer::shed(bool& progress) {
  if (has_too_many_mappings()) EBBTIDE_TRY(shed_mapping(progress));
  if (!progress && full_disk_.has_subpages_to_give_up()) EBBTIDE_TRY(saver_.shed(progress));
  if (!progress) EBBTIDE_TRY(shed_own_frame(progress));
  return !progress && shares_.are_over_budget() ? shares_.shed(progress) : Status{};
}

// Private frames go only if whole frames alone take too many mappings. Frames::allowance() covers
// that.
Status Reclaimer::shed_mapping(bool& progress) {
  Page* lent = pages_.oldest(Queue::kLentZeros);
  if (lent != nullptr && !lent->is_pinned() &&
      pages_.size(Queue::kLentZeros) > frames_.max_units() / 4) {
    progress = true;
    return pages_.withdraw_zeros(*lent);
  }
  if (frames_.units_left() < 0 && frames_.fork_shared() > frames_.max_units() / 2) {
    EBBTIDE_TRY(shares_.shed(progress));
    if (progress) return {};
  }
  return room_.has_too_many_mappings() ? saver_.shed_mapping(progress) : Status{};
}

Status Reclaimer::shed_own_frame(bool& progress) {
  const std::int64_t surplus = -frames_.allowance();
  if (surplus <= 0 && (frames_.spare() == 0 || !account_.others_need_spare_frames(sys::now()))) {
    return {};
  }
  std::optional<Frame> frame = evictor_.take_spare_frame();
  if (!frame && surplus > 0) frame = frames_.take_ready();
  if (frame) {
    progress = true;
    frames_.destroy(*frame);
    return {};
  }
  if (surplus > 0 && room_.should_yield()) EBBTIDE_TRY(saver_.shed(progress));
  if (progress || surplus <= static_cast<std::int64_t>(evictor_.saving())) return {};
  Page* victim = choose_victim(true);
  if (victim == nullptr) return {};
  progress = true;
  if (surplus > 1) io_.wake_one();
  return evictor_.evict(*victim);
}

Status Reclaimer::rebalance(bool waits) {
  // A caller that does not wait must soon get to measure the process again.
  const sys::Nanoseconds deadline = sys::now() + kLongestRound / 10;
  pages_.wait_for_fork();
  evictor_.collect_frees();
  policy_.forget_old_pressure(sys::now());
  full_disk_.answer();
  frames_.adjust_floor();
  EBBTIDE_TRY(shares_.follow_other_holders());
  if (waits) account_.ledger().wake_all();
  ProgressWatch watch;
  const auto goes_on = [&] {
    if (!waits) return sys::now() < deadline;
    return account_.job_frames_left() < 0 && frames_.is_job_shrinking(watch);
  };
  for (bool progress = true; progress && goes_on();) {
    pages_.wait_for_fork();
    progress = false;
    if (const Status status = shed(progress); !status.ok()) {
      if (account_.job_frames_left() >= 0 || !relieve_full_disk(status)) return status;
      pages_.wait_for_fork();
      progress = false;
      EBBTIDE_TRY(shed(progress));
      progress = true;
    }
    if (!progress && waits && pages_.busy_count() > threads_needing_frames_ &&
        frames_.allowance() < 0) {
      pages_.wait_for_change();
      progress = true;
    }
  }
  if (waits) frames_.wait_for_room();
  return {};
}

bool Reclaimer::recover_mappings(Status failure, int& attempts) {
  // That is enough to give up every mapping. Later attempts would only undo the caller's own work.
  constexpr int kMaxAttempts = 64;
  if (failure.failure != Failure::kMapping || failure.error != ENOMEM || !config_.serves_faults ||
      ++attempts > kMaxAttempts) {
    return false;
  }
  const std::size_t before = mapped_units();
  frames_.limit_units(std::min(frames_.max_units(), before - before / 4));
  backend_.release_spare_mappings();
  for (bool progress = true; progress && has_too_many_mappings();) {
    pages_.wait_for_fork();
    progress = false;
    if (!shed(progress).ok()) break;
  }
  if (mapped_units() >= before) return false;
  backend_.hold_spare_mappings();
  return true;
}

Page* Reclaimer::choose_victim(bool is_urgent) {
  policy_.record_pressure(sys::now());
  return policy_.replacement.victim(frames_.evictable(), is_urgent);
}

// False if `failure` has another cause.
bool Reclaimer::relieve_full_disk(Status failure) {
  if (!config_.serves_faults || !FullDisk::explains(failure)) return false;
  full_disk_.ask_all_processes();
  return true;
}

}  // namespace ebbtide
