// Keeps the process within its part of the budget: measures what cannot be paged, sheds frames
// when that grows or another process needs them, and returns frames that have long been idle.
#pragma once

#include "preload/gauge.hpp"

namespace ebbtide::preload {

struct Process;

class BudgetMonitor {
 public:
  explicit BudgetMonitor(Process& process) : process_(process) {}
  Status open();

  // Starts the budget monitor's thread, once. A process that holds little goes without.
  void start() {
    if (!started_.load(std::memory_order_relaxed)) start_thread_once();
  }
  // Measures now, and if the budget is overdrawn, holds the caller until that is mended.
  void check();
  // The same for a signal handler, or any caller that has blocked signals.
  void hold_if_overdrawn();
  // Waits for room that the caller is about to fill, and keeps it until that is done. Signal-safe.
  void claim(std::int64_t bytes);
  void release(std::int64_t bytes);
  // Makes room for memory that is likely to be filled soon, and keeps it for a short while.
  void expect(std::int64_t bytes);

  // The parts of a fork: while the child is alone with the locks, and once it may start threads.
  void reset_in_child();
  void restart_in_child();

  Descriptor& gauge() { return gauge_.file(); }

 private:
  void start_thread_once();
  [[noreturn]] void run();
  void widen_if_due();
  void rebalance(bool patient);
  void start_io_threads();
  void learn_if_crowded();
  void release_idle_frames(sys::Nanoseconds now);
  sys::Nanoseconds pause() const;
  std::int64_t room() const;

  Process& process_;
  Gauge gauge_{process_};
  std::atomic<bool> started_{false};
  bool parent_had_started_ = false;
  bool is_learning_ = false;
  int io_threads_ = 0;
  std::atomic<sys::Nanoseconds> expected_until_{0};
  std::atomic<std::int64_t> checked_bytes_{0};
  std::atomic<std::int64_t> middling_growth_{0};

  std::uint64_t activity_ = 0;
  sys::Nanoseconds quiet_since_ = 0;
  sys::Nanoseconds period_since_ = 0;
  std::size_t least_spare_ = 0;
};

// For each request that goes to another allocator. Unpageable memory can grow faster than the
// budget monitor's thread gets to run, so the thread that asks for it measures too, now and then.
extern thread_local constinit std::size_t unmeasured_bytes;
// The part of that in blocks which the heap could take, though it prefers larger ones.
extern thread_local constinit std::size_t middling_bytes;
inline constexpr std::size_t kSmallestMiddling = 2 * kKiB;
inline constexpr std::size_t kBytesBetweenChecks = 4 * kMiB;
void check_unmanaged();
inline void note_unmanaged(std::size_t size) {
  unmeasured_bytes += size;
  if (size >= kSmallestMiddling && size < 64 * kKiB) middling_bytes += size;
  if (unmeasured_bytes >= kBytesBetweenChecks) [[unlikely]] {
    check_unmanaged();
  }
}

}  // namespace ebbtide::preload
