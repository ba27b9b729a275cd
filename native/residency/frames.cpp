#include "residency/frames.hpp"

namespace ebbtide {

bool Frames::open() {
  floor_ = config_.floor;
  return idle_.grow(backend_.space().size / backend_.page_size());
}

const char* Frames::check() const {
  std::size_t owned = idle_count_ + subpage_frames_;
  for (int queue = 1; queue <= static_cast<int>(Queue::kPinned); ++queue) {
    owned += pages_.size(static_cast<Queue>(queue));
  }
  if (fork_shared_ != pages_.size(Queue::kForkShared)) return "fork-shared frames do not add up";
  return owned == count() ? nullptr : "the account does not match the frames";
}

std::int64_t Frames::allowance() const {
  const std::int64_t allowed = std::min(account_.own_frames_left(sys::now()), units_left());
  if (config_.ceiling == SIZE_MAX) return allowed;
  const std::size_t below_ceiling = config_.ceiling + pages_.pinned_count() - count();
  return std::min(allowed, static_cast<std::int64_t>(below_ceiling));
}

void Frames::adjust_floor() {
  const auto highest = static_cast<std::int64_t>(config_.floor);
  floor_ = std::clamp(account_.even_part(), highest / 2, highest);
  publish_fixed_frames();
}

std::optional<Frame> Frames::take_idle() {
  if (idle_count_ == 0) return std::nullopt;
  return idle_[--idle_count_];
}

std::optional<Frame> Frames::take_ready() {
  Page* page = pages_.oldest(Queue::kReady);
  if (page == nullptr) return std::nullopt;
  return pages_.take_frame(*page);
}

std::optional<Frame> Frames::try_create() {
  const sys::Nanoseconds now = sys::now();
  if (allowance() <= 0 || !account_.try_charge(now)) {
    account_.request_frames(now);
    return std::nullopt;
  }
  Frame frame = 0;
  return create_charged(frame).ok() ? std::optional(frame) : std::nullopt;
}

Status Frames::force_create(Frame& frame) {
  // A frame that does not exist yet is only claimed. If it were charged, the measurement of
  // unpageable memory would come out too low by as much.
  const auto bytes = static_cast<std::int64_t>(pages_.page_size());
  account_.row().claimed_bytes += bytes;
  wait_for_room();
  account_.charge();
  account_.row().claimed_bytes -= bytes;
  account_.ledger().record_peak();
  return create_charged(frame);
}

Status Frames::create_charged(Frame& frame) {
  const Status status = backend_.create_frame(frame);
  if (!status.ok()) account_.refund();
  return status;
}

void Frames::destroy(Frame frame) {
  backend_.destroy_frame(frame);
  account_.refund();
}

void Frames::wait_for_room() {
  Ledger& ledger = account_.ledger();
  ProgressWatch watch;
  sys::Nanoseconds pause = kLongestRound / 128;
  while (account_.job_frames_left() < 0 && sys::now() >= no_waits_until_) {
    ledger.reap(account_.index());
    if (!account_.others_will_shrink(sys::now())) return;
    if (!is_job_shrinking(watch)) no_waits_until_ = sys::now() + patience(ledger.totals());
    ledger.wake_all();
    const Unlocked unlocked(pages_.lock());
    sys::sleep(pause);
    pause = std::min(2 * pause, kLongestRound / 8);  // many processes may be waiting
  }
}

bool Frames::is_job_shrinking(ProgressWatch& watch) const {
  const Ledger& ledger = account_.ledger();
  return watch.is_falling(ledger.resident_bytes(), sys::now(), patience(ledger.totals()));
}

void Frames::convert_to_subpage_frame(Frame frame) {
  backend_.destroy_frame(frame);
  ++subpage_frames_;
}

void Frames::force_subpage_frame() {
  account_.charge();
  ++subpage_frames_;
}

void Frames::release_subpage_frame() {
  assert(subpage_frames_ != 0);
  --subpage_frames_;
  account_.refund();
}

void Frames::convert_to_fork_shared() {
  account_.refund();
  ++fork_shared_;
}

void Frames::convert_to_private() {
  account_.charge();
  --fork_shared_;
}

void Frames::destroy_fork_shared(Frame frame) {
  backend_.destroy_frame(frame);
  --fork_shared_;
}

std::size_t Frames::mapped_units() const {
  return count() - subpage_frames_ + fork_shared_ + pages_.size(Queue::kLentZeros);
}

std::int64_t Frames::units_left() const {
  return static_cast<std::int64_t>(max_units_ + pages_.pinned_count()) -
         static_cast<std::int64_t>(mapped_units());
}

void Frames::limit_units(std::size_t max_units) {
  max_units_ = std::max(max_units, 2 * config_.floor);
}

}  // namespace ebbtide
