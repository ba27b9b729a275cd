#include "preload/budget/monitor.hpp"

#include <algorithm>
#include <cstdlib>
#include <string_view>
#include <utility>

#include "ledger/division.hpp"
#include "platform/process.hpp"
#include "platform/signals.hpp"
#include "platform/thread.hpp"
#include "preload/budget/cache_allowance.hpp"
#include "preload/budget/codec_loading.hpp"
#include "preload/budget/growth_timer.hpp"
#include "preload/budget/last_warning.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/failures.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

// ebbtide's own tests set this, to have the engine check its invariants while it works.
constexpr const char* kChecksVariable = "_EBBTIDE_CHECKS";
bool reports_passed_check = false;

void report_check(const char* violation) {
  static std::atomic<bool> said;
  if (violation != nullptr) {
    Text reason;
    stop((reason << "the engine's records are broken: " << violation << ".").c_str());
  }
  if (reports_passed_check && engine().ledger.totals().spill_read_bytes != 0) {
    say_once(said, "the engine's records are sound.");
  }
}

}  // namespace

void check_unmanaged() {
  unmanaged_requests.bytes = 0;
  if (has_joined() && engine().fork_mark.is_set()) budget_monitor().check();
  unmanaged_requests.medium_bytes = 0;
}

Status BudgetMonitor::open() {
  if (const char* checks = std::getenv(kChecksVariable)) {
    reports_passed_check = std::string_view(checks) == "verbose";
    residency_.keep_checking(report_check);
  }
  return meter_.open();
}

void BudgetMonitor::check() {
  const EngineCall call;
  start_growth_timer();
  check_with_signals_blocked();
  manage_medium_blocks_if_due();
}

void BudgetMonitor::check_with_signals_blocked() {
  meter_.measure();
  wait_if_over_budget();
}

void BudgetMonitor::claim(std::int64_t bytes) {
  const EngineCall call;
  residency_.row().claimed_bytes += bytes;
  wait_if_over_budget();
}

void BudgetMonitor::release(std::int64_t bytes) {
  const EngineCall call;
  meter_.measure();
  residency_.row().claimed_bytes -= bytes;
}

void BudgetMonitor::expect(std::int64_t bytes) {
  start();
  const EngineCall call;
  start_growth_timer();
  expected_until_ = INT64_MAX;
  raise_to(residency_.row().expected_bytes, std::min(bytes, ledger_.budget()));
  if (job_bytes_left() < 0) rebalance(Wait::kUntilWithinBudget);
  expected_until_ = sys::now() + 10 * kLongestRound;
}

void BudgetMonitor::reset_in_child() {
  parent_had_started_ = started_.exchange(false);
  io_threads_ = 0;
  has_started_prediction_ = false;
  if (ledger_.settings().tracing) engine().start_prediction();
  meter_.reset_in_child();
  restart_growth_timer();
}

void BudgetMonitor::restart_in_child() {
  if (parent_had_started_) start();
}

void BudgetMonitor::start_thread_once() {
  // A thread that the child of a vfork started would end with that child.
  if (is_vfork_child() || started_.exchange(true)) return;
  const sys::KeepErrno keep;
  const auto body = [](void* monitor) -> void* { static_cast<BudgetMonitor*>(monitor)->run(); };
  if (start_thread(body, this)) return;
  static std::atomic<bool> said;
  say_once(said, "cannot start a thread, so the budget may not hold. Raise ulimit -u.");
}

void BudgetMonitor::run() {
  FutexWord& wake_word = ledger_.totals().wake_word;
  Row& row = residency_.row();
  sys::Nanoseconds reaped_at = 0;
  // When the launcher lets a paused process give up frames, it tells the engine's threads from the
  // program's by this mask.
  const SignalsBlocked blocked;
  stop_growth_timer();
  is_monitor_thread = true;
  row.monitor_thread = sys::thread_id();
  while (true) {
    const std::uint32_t wakes_seen = wake_word;
    const sys::Nanoseconds now = sys::now();
    row.heartbeat = now;
    if (now > expected_until_) row.expected_bytes = 0;
    if (!meter_.measure()) exit_if_program_has_ended();
    if (now - reaped_at > 250 * sys::kMillisecond) {
      reaped_at = now;
      residency_.reap();
    }
    heap_.answer_inquiry_if_due();
    if (residency_.needs_io_threads()) {
      start_io_threads();
      start_loading_codecs();  // after them, since no thread can start during a load
    }
    exchange_mapping_counts();
    rebalance(Wait::kNo);
    set_cache_allowance(job_bytes_left(), ledger_.headroom());
    raise_to(ledger_.totals().peak_live_bytes, ledger_.live_bytes());
    release_idle_frames(now);
    start_prediction_if_due();
    collector_.update(pages_all_memory() && residency_.stats().is_paging, row.live_bytes);
    futex_wait(wake_word, wakes_seen, time_to_next_round(), FutexScope::kJob);
  }
}

// After pthread_exit() in main, a process exits when its last thread ends. Ours never end, so the
// monitor exits in that thread's place.
void BudgetMonitor::exit_if_program_has_ended() const {
  constexpr int kMainAndMonitor = 2;
  if (!sys::describe_main_thread().has_ended ||
      sys::thread_count() != kMainAndMonitor + io_threads_)
    return;
  sys::set_signal_mask(kAllButFaults);  // the exit handlers may touch paged memory
  std::exit(0);
}

// The launcher counts the process's mappings, and tells the engine how many it may have.
void BudgetMonitor::exchange_mapping_counts() {
  Row& row = residency_.row();
  if (const std::int64_t limit = row.max_mappings.exchange(0)) residency_.limit_mappings(limit);
  row.mappings = static_cast<std::int64_t>(residency_.mappings());
}

void BudgetMonitor::start_io_threads() {
  const auto body = [](void*) -> void* {
    const SignalsBlocked blocked;
    stop_growth_timer();
    engine().residency.run_io_thread();
    return nullptr;
  };
  while (io_threads_ < Residency::kIoThreads && start_thread(body, nullptr)) ++io_threads_;
}

// Prediction starts early enough that the planner knows the blocks when paging begins.
void BudgetMonitor::start_prediction_if_due() {
  if (has_started_prediction_ || ledger_.live_bytes() < ledger_.budget() / 4) return;
  has_started_prediction_ = true;
  engine().start_prediction();
}

// A process that has been quiet for a while gives up all of its idle frames. A busy one gives up as
// many as went unused for a whole period.
void BudgetMonitor::release_idle_frames(sys::Nanoseconds now) {
  constexpr sys::Nanoseconds kQuiet = 2 * sys::kSecond;
  constexpr sys::Nanoseconds kPeriod = 30 * sys::kSecond;
  const ResidencyStats stats = residency_.stats();
  const std::uint64_t activity = stats.touches + heap_.allocations();
  if (std::exchange(activity_, activity) != activity) quiet_since_ = now;
  min_spare_in_period_ = std::min(min_spare_in_period_, stats.spare_bytes);
  if (now - quiet_since_ > kQuiet && stats.spare_bytes != 0) {
    residency_.release_spare(256 * kMiB);
  } else if (now - period_since_ > kPeriod) {
    period_since_ = now;
    const std::size_t released = residency_.release_spare(min_spare_in_period_);
    min_spare_in_period_ = stats.spare_bytes - std::min(stats.spare_bytes, released);
  }
}

// This is about as long as the fastest allocator would need to use up the room that is left.
sys::Nanoseconds BudgetMonitor::time_to_next_round() const {
  const JobSettings& settings = ledger_.settings();
  return std::clamp(settings.capabilities.time_to_fill(job_bytes_left() + ledger_.headroom() / 2),
                    settings.shortest_round, kLongestRound);
}

// Once medium blocks are seen to pile up, as in a list of small arrays, the heap takes them too.
void BudgetMonitor::manage_medium_blocks_if_due() {
  const std::int64_t unpageable = meter_.unpageable_level();
  const std::int64_t growth = unpageable - unpageable_at_last_check_.exchange(unpageable);
  const std::size_t requested = unmanaged_requests.medium_bytes;
  if (4 * requested < 3 * kBytesBetweenChecks) return;
  const std::int64_t total = medium_growth_ += std::min<std::int64_t>(growth, requested);
  if (total < 0) medium_growth_ = 0;
  if (total > ledger_.budget() / 8) smallest_managed = kSmallestMedium;
}

void BudgetMonitor::wait_if_over_budget() {
  const auto excess = [this] { return -job_bytes_left() - ledger_.headroom() / 4; };
  if (excess() <= 0) return;
  rebalance(Wait::kUntilWithinBudget);
  wait_for_last_warning(ledger_, excess());
}

void BudgetMonitor::rebalance(Wait wait) {
  const Status status = residency_.rebalance(wait == Wait::kUntilWithinBudget);
  // With the disk full the budget cannot hold. It is better to say so than to be killed.
  if (!status.ok() && job_bytes_left() < -ledger_.headroom() / 2) stop(status);
}

std::int64_t BudgetMonitor::job_bytes_left() const {
  return frame_budget(ledger_) - ledger_.resident_bytes();
}

}  // namespace ebbtide::preload
