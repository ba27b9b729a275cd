#include "preload/budget_monitor.hpp"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "ledger/division.hpp"
#include "platform/thread.hpp"
#include "preload/growth_timer.hpp"
#include "preload/process.hpp"
#include "preload/report.hpp"
#include "preload/signal_masks.hpp"

namespace ebbtide::preload {
namespace {

// For ebbtide's own tests: has the engine check its invariants while it works.
constexpr const char* kChecksVariable = "_EBBTIDE_CHECKS";
bool says_if_sound = false;

void judge_check(const char* fault) {
  static std::atomic<bool> said;
  if (fault != nullptr) {
    Text line;
    stop(line << "ebbtide: stopped: the engine's records are broken: " << fault << ".");
  }
  if (says_if_sound && process().ledger.totals().spill_read_bytes != 0) {
    say_once(said, "the engine's records are sound.");
  }
}

bool main_thread_has_ended() {
  Descriptor file;
  std::array<char, 64> text{};
  if (file.open("/proc/self/stat", O_RDONLY) < 0 ||
      file.call(SYS_read, text.data(), text.size() - 1) <= 0) {
    return false;
  }
  const char* name_end = std::strrchr(text.data(), ')');
  return name_end != nullptr && std::string_view(name_end).starts_with(") Z");
}

// A directory in /proc has a link for each thread, and two more.
std::int64_t thread_count() {
  struct stat found{};
  if (sys::call(SYS_newfstatat, AT_FDCWD, "/proc/self/task", &found, 0) < 0) return -1;
  return static_cast<std::int64_t>(found.st_nlink) - 2;
}

}  // namespace

thread_local constinit std::size_t unmeasured_bytes = 0;
thread_local constinit std::size_t middling_bytes = 0;

void check_unmanaged() {
  unmeasured_bytes = 0;
  if (has_joined() && process().fork_mark.is_set()) process().budget_monitor.check();
  middling_bytes = 0;
}

Status BudgetMonitor::open() {
  if (const char* checks = std::getenv(kChecksVariable)) {
    says_if_sound = std::string_view(checks) == "verbose";
    process_.residency.keep_checking(judge_check);
  }
  return gauge_.open();
}

void BudgetMonitor::check() {
  const EngineCall engine;
  start_growth_timer();
  hold_if_overdrawn();
  widen_if_due();
}

void BudgetMonitor::hold_if_overdrawn() {
  gauge_.measure();
  if (room() < -process_.ledger.headroom() / 4) rebalance(true);
}

void BudgetMonitor::claim(std::int64_t bytes) {
  const EngineCall engine;
  process_.residency.row().claimed_bytes += bytes;
  if (room() < -process_.ledger.headroom() / 4) rebalance(true);
}

void BudgetMonitor::release(std::int64_t bytes) {
  const EngineCall engine;
  gauge_.measure();
  process_.residency.row().claimed_bytes -= bytes;
}

// Once middling blocks are seen to pile up, as in a list of small arrays, the heap takes them too.
void BudgetMonitor::widen_if_due() {
  const std::int64_t bytes = process_.residency.row().other_bytes;
  const std::int64_t growth = bytes - checked_bytes_.exchange(bytes);
  if (4 * middling_bytes < 3 * kBytesBetweenChecks) return;
  const std::int64_t piled = middling_growth_ += std::min<std::int64_t>(growth, middling_bytes);
  if (piled < 0) middling_growth_ = 0;
  if (piled > process_.ledger.budget() / 8) smallest_managed = kSmallestMiddling;
}

void BudgetMonitor::expect(std::int64_t bytes) {
  start();
  const EngineCall engine;
  start_growth_timer();
  expected_until_ = INT64_MAX;
  raise_to(process_.residency.row().expected_bytes, std::min(bytes, process_.ledger.budget()));
  if (room() < 0) rebalance(true);
  expected_until_ = sys::now() + 10 * kLongestRound;
}

void BudgetMonitor::reset_in_child() {
  parent_had_started_ = started_.exchange(false);
  io_threads_ = 0;
  is_learning_ = false;
  if (process_.settings().tracing) process_.start_prediction();
  gauge_.reset_in_child();
  restart_growth_timer();
}

void BudgetMonitor::restart_in_child() {
  if (parent_had_started_) start();
}

void BudgetMonitor::start_thread_once() {
  if (started_.exchange(true)) return;
  const sys::KeepErrno keep;
  const auto body = [](void* budget_monitor) -> void* {
    static_cast<BudgetMonitor*>(budget_monitor)->run();
  };
  if (start_thread(body, this)) return;
  static std::atomic<bool> said;
  say_once(said, "cannot start a thread, so the budget may not hold. Raise ulimit -u.");
}

void BudgetMonitor::run() {
  FutexWord& bell = process_.ledger.totals().wake_word;
  Row& row = process_.residency.row();
  sys::Nanoseconds reaped_at = 0;
  // The launcher knows the engine's threads by this, when it lets a paused process give up frames.
  const SignalsBlocked blocked;
  stop_growth_timer();
  row.monitor_thread = sys::call(SYS_gettid);
  while (true) {
    const std::uint32_t rung = bell;
    const sys::Nanoseconds now = sys::now();
    row.heartbeat = now;
    if (now > expected_until_) row.expected_bytes = 0;
    // After pthread_exit() in main, the process ends with its last thread: that must not be ours.
    if (!gauge_.measure() && main_thread_has_ended() && thread_count() == 2 + io_threads_) {
      set_kernel_mask(kAllButFaults);  // the exit handlers may touch paged memory
      std::exit(0);
    }
    if (now - reaped_at > 250 * sys::kMillisecond) {
      reaped_at = now;
      process_.residency.reap();
      if (const Address read = process_.residency.take_last_read()) {
        const std::size_t block = process_.heap().size_of_large_block_at(read);
        if (block != 0)
          process_.ledger.totals().paging_block_bytes = static_cast<std::int64_t>(block);
      }
    }
    if (process_.residency.needs_io_threads()) start_io_threads();
    if (const std::int64_t most = row.max_mappings.exchange(0)) {
      process_.residency.limit_mappings(most);
    }
    row.mappings = static_cast<std::int64_t>(process_.residency.mappings());
    rebalance(false);
    raise_to(process_.ledger.totals().peak_live_bytes, process_.ledger.live_bytes());
    release_idle_frames(now);
    learn_if_crowded();
    futex_wait(bell, rung, pause(), FutexScope::kJob);
  }
}

void BudgetMonitor::rebalance(bool patient) {
  const Status status = process_.residency.rebalance(patient);
  // With the disk full the budget cannot hold: better to say so than to be killed.
  if (!status.ok() && room() < -process_.ledger.headroom() / 2) stop(status);
}

void BudgetMonitor::start_io_threads() {
  const auto body = [](void*) -> void* {
    const SignalsBlocked blocked;
    stop_growth_timer();
    process().residency.run_io_thread();
    return nullptr;
  };
  if (io_threads_ == Residency::kIoThreads) return;
  const SignalsBlocked restores_mask;  // our own hooks unblock SIGSEGV while a thread is started
  while (io_threads_ < Residency::kIoThreads && start_thread(body, nullptr)) ++io_threads_;
}

// Early enough that the planner knows the blocks when paging begins.
void BudgetMonitor::learn_if_crowded() {
  if (is_learning_ || process_.ledger.live_bytes() < process_.ledger.budget() / 4) return;
  is_learning_ = true;
  process_.start_prediction();
}

// All of them after a quiet while; in a busy process, as many as went unused for a whole period.
void BudgetMonitor::release_idle_frames(sys::Nanoseconds now) {
  constexpr sys::Nanoseconds kQuiet = 2 * sys::kSecond;
  constexpr sys::Nanoseconds kPeriod = 30 * sys::kSecond;
  const ResidencyStats stats = process_.residency.stats();
  const std::uint64_t activity = stats.touches + process_.heap().allocations();
  if (std::exchange(activity_, activity) != activity) quiet_since_ = now;
  least_spare_ = std::min(least_spare_, stats.spare_bytes);
  if (now - quiet_since_ > kQuiet && stats.spare_bytes != 0) {
    process_.residency.release_spare(256 * kMiB);
  } else if (now - period_since_ > kPeriod) {
    period_since_ = now;
    least_spare_ = stats.spare_bytes -
                   std::min(stats.spare_bytes, process_.residency.release_spare(least_spare_));
  }
}

// About as long as the fastest allocator would need to use up the room that is left.
sys::Nanoseconds BudgetMonitor::pause() const {
  const JobSettings& settings = process_.settings();
  return std::clamp(settings.capabilities.time_to_fill(room() + process_.ledger.headroom() / 2),
                    settings.shortest_round, kLongestRound);
}

std::int64_t BudgetMonitor::room() const {
  return frame_budget(process_.ledger) - process_.ledger.resident_bytes();
}

}  // namespace ebbtide::preload
