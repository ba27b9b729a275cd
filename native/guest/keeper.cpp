#include "guest/keeper.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include "base/thread.hpp"
#include "guest/guest.hpp"
#include "guest/report.hpp"
#include "ledger/division.hpp"

namespace ebbtide::guest {
namespace {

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
  if (has_joined() && guest().fork_mark.is_set()) guest().keeper.check();
  middling_bytes = 0;
}

Status Keeper::open() {
  EBBTIDE_TRY(status_of(gauge_.open("/proc/self/statm", O_RDONLY), Failure::kLedger));
  measure();
  return {};
}

void Keeper::check() {
  const EngineCall engine;
  measure();
  widen_if_due();
  if (room() < -guest_.settings().headroom / 4) rebalance(true);
}

// Once middling blocks are seen to pile up, as in a list of small arrays, the heap takes them too.
void Keeper::widen_if_due() {
  const std::int64_t bytes = guest_.residency.row().other_bytes;
  const std::int64_t growth = bytes - checked_bytes_.exchange(bytes);
  if (4 * middling_bytes < 3 * kBytesBetweenChecks) return;
  const std::int64_t piled = middling_growth_ += std::min<std::int64_t>(growth, middling_bytes);
  if (piled < 0) middling_growth_ = 0;
  if (piled > guest_.settings().budget / 8) smallest_managed = kSmallestMiddling;
}

void Keeper::expect(std::size_t bytes) {
  start();
  const EngineCall engine;
  expected_until_ = sys::now() + sys::kSecond;
  const auto most = static_cast<std::size_t>(guest_.settings().budget);
  raise_to(guest_.residency.row().expected_bytes, static_cast<std::int64_t>(std::min(bytes, most)));
  if (room() < 0) rebalance(true);
  expected_until_ = sys::now() + sys::kSecond;
}

void Keeper::reset_in_child() {
  parent_had_started_ = started_.exchange(false);
  movers_ = 0;
  is_learning_ = false;
  if (guest_.settings().tracing) guest_.start_foresight();
  gauge_.forget_users();
  inherited_ = 0;
  if (gauge_.open("/proc/self/statm", O_RDONLY) < 0) return;  // the launcher's survey remains
  const auto frames = static_cast<std::int64_t>(guest_.residency.stats().frame_bytes);
  inherited_ = anonymous_bytes().value_or(frames) - frames;
  raise_to(guest_.residency.row().forked_bytes, inherited_);
}

void Keeper::restart_in_child() {
  if (parent_had_started_) start();
}

void Keeper::start_thread_once() {
  if (started_.exchange(true)) return;
  const sys::KeepErrno keep;
  const auto body = [](void* keeper) -> void* { static_cast<Keeper*>(keeper)->run(); };
  if (start_thread(body, this)) return;
  static std::atomic<bool> said;
  say_once(said, "cannot start a thread, so the budget may not hold. Raise ulimit -u.");
}

void Keeper::run() {
  FutexWord& bell = guest_.ledger.totals().bell;
  sys::Nanoseconds reaped_at = 0;
  while (true) {
    const std::uint32_t rung = bell;
    const sys::Nanoseconds now = sys::now();
    guest_.residency.row().heartbeat = now;
    if (now > expected_until_) guest_.residency.row().expected_bytes = 0;
    // After pthread_exit() in main, the process ends with its last thread: that must not be ours.
    if (!measure() && main_thread_has_ended() && thread_count() == 2 + movers_) std::exit(0);
    if (now - reaped_at > 250 * sys::kMillisecond) {
      reaped_at = now;
      guest_.residency.reap();
      if (const Address read = guest_.residency.take_last_read()) {
        const std::size_t block = guest_.heap().size_of_large_block_at(read);
        if (block != 0)
          guest_.ledger.totals().paging_block_bytes = static_cast<std::int64_t>(block);
      }
    }
    if (guest_.residency.needs_movers()) start_movers();
    rebalance(false);
    raise_to(guest_.ledger.totals().peak_live_bytes, guest_.ledger.live_bytes());
    release_idle_frames(now);
    learn_if_crowded();
    futex_wait(bell, rung, pause(), FutexScope::kJob);
  }
}

// Null once the main thread has ended, which empties the file.
std::optional<std::int64_t> Keeper::anonymous_bytes() {
  std::array<char, 96> text{};
  if (gauge_.call(SYS_pread64, text.data(), text.size() - 1, 0) <= 0) return std::nullopt;
  char* next = text.data();
  const std::int64_t size = std::strtoll(next, &next, 10);
  const std::int64_t resident = std::strtoll(next, &next, 10);
  const std::int64_t file_backed = std::strtoll(next, &next, 10);
  if (size == 0) return std::nullopt;
  return (resident - file_backed) * static_cast<std::int64_t>(sys::page_size());
}

bool Keeper::measure() {
  Row& row = guest_.residency.row();
  const std::size_t before = guest_.residency.stats().frame_bytes;
  const std::optional<std::int64_t> anonymous = anonymous_bytes();
  if (!anonymous) return false;
  const std::size_t after = guest_.residency.stats().frame_bytes;
  const auto [fewer, more] = std::minmax(before, after);
  if (more - fewer <= 2 * guest_.page_size()) {
    const std::int64_t other = *anonymous - static_cast<std::int64_t>(fewer) - inherited_;
    row.other_bytes = std::max(other, std::int64_t{0});
  }
  if (rusage usage{}; row.forked_bytes != 0 && sys::call(SYS_getrusage, RUSAGE_SELF, &usage) == 0) {
    row.faulted_bytes = usage.ru_minflt * static_cast<std::int64_t>(sys::page_size());
  }
  return true;
}

void Keeper::rebalance(bool patient) {
  const Status status = guest_.residency.rebalance(patient);
  // With the disk full the budget cannot hold: better to say so than to be killed.
  if (!status.ok() && room() < -guest_.settings().headroom / 2) stop(status);
}

void Keeper::start_movers() {
  const auto body = [](void*) -> void* {
    guest().residency.run_mover();
    return nullptr;
  };
  while (movers_ < Residency::kMovers && start_thread(body, nullptr)) ++movers_;
}

// Early enough that the planner knows the blocks when paging begins.
void Keeper::learn_if_crowded() {
  if (is_learning_ || guest_.ledger.live_bytes() < guest_.settings().budget / 4) return;
  is_learning_ = true;
  guest_.start_foresight();
}

// All of them after a quiet while; in a busy process, as many as went unused for a whole period.
void Keeper::release_idle_frames(sys::Nanoseconds now) {
  constexpr sys::Nanoseconds kQuiet = 2 * sys::kSecond;
  constexpr sys::Nanoseconds kPeriod = 30 * sys::kSecond;
  const ResidencyStats stats = guest_.residency.stats();
  const std::uint64_t activity = stats.touches + guest_.heap().allocations();
  if (std::exchange(activity_, activity) != activity) quiet_since_ = now;
  least_spare_ = std::min(least_spare_, stats.spare_bytes);
  if (now - quiet_since_ > kQuiet && stats.spare_bytes != 0) {
    guest_.residency.release_spare(256 * kMiB);
  } else if (now - period_since_ > kPeriod) {
    period_since_ = now;
    least_spare_ = stats.spare_bytes -
                   std::min(stats.spare_bytes, guest_.residency.release_spare(least_spare_));
  }
}

// About as long as the fastest allocator would need to use up the room that is left.
sys::Nanoseconds Keeper::pause() const {
  constexpr std::int64_t kBytesPerNanosecond = 4;
  const std::int64_t margin = room() + guest_.settings().headroom / 2;
  const sys::Nanoseconds shortest = guest_.settings().torture ? 20 : 4;
  return std::clamp(margin / kBytesPerNanosecond, shortest * sys::kMillisecond,
                    100 * sys::kMillisecond);
}

std::int64_t Keeper::room() const {
  return pool_bytes(guest_.ledger) - guest_.ledger.resident_bytes();
}

}  // namespace ebbtide::guest
