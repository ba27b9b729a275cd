// Keeps the process within its part of the budget. The monitor measures the memory that cannot be
// paged, gives up frames when that grows or another process needs them, and returns frames that
// have long been idle. It does so on a thread of its own, and on the threads that cause growth.
//
// It takes the residency lock, and no other.
#pragma once

#include "ledger/protocol.hpp"
#include "preload/budget/usage_meter.hpp"
#include "preload/engine/engine.hpp"
#include "preload/python/collector.hpp"
#include "preload/support/global.hpp"

namespace ebbtide::preload {

// What the monitor's thread asks of the heap, which lies in a higher layer.
struct HeapQueries {
  std::uint64_t (*allocations)();
  void (*answer_inquiry_if_due)();
};

class BudgetMonitor {
 public:
  BudgetMonitor(Engine& engine, HeapQueries heap)
      : ledger_(engine.ledger), residency_(engine.residency), heap_(heap) {}
  Status open();

  // Starts the monitor's thread at the first call, and so may call malloc. A process that holds
  // little never calls this.
  void start() {
    if (!has_started()) start_thread_once();
  }
  bool has_started() const { return started_.load(std::memory_order_relaxed); }
  // Measures now. If the job is over its budget, the caller waits until it no longer is.
  void check();
  // The same for the SIGSEGV handler, or any other caller that has blocked signals.
  void check_with_signals_blocked();
  // Waits for room that the caller is about to fill, and keeps it until release(). Signal-safe.
  void claim(std::int64_t bytes);
  void release(std::int64_t bytes);
  // Makes room for memory that is likely to be filled soon, and keeps it for a short while.
  void expect(std::int64_t bytes);

  // In the child of a fork: first while it holds the locks, and then once it may start threads.
  void reset_in_child();
  void restart_in_child();

  Descriptor& usage_file() { return meter_.file(); }

 private:
  enum class Wait : bool { kNo, kUntilWithinBudget };

  void start_thread_once();
  [[noreturn]] void run();
  void exit_if_program_has_ended() const;
  void exchange_mapping_counts();
  void start_io_threads();
  void start_prediction_if_due();
  void release_idle_frames(sys::Nanoseconds now);
  sys::Nanoseconds time_to_next_round() const;

  void manage_medium_blocks_if_due();
  void wait_if_over_budget();
  void rebalance(Wait wait);
  // What the job may still take. It is negative once the job has eaten into its headroom.
  std::int64_t job_bytes_left() const;

  Ledger& ledger_;
  Residency& residency_;
  HeapQueries heap_;
  UsageMeter meter_;
  Collector collector_;
  std::atomic<bool> started_{false};
  bool parent_had_started_ = false;
  std::atomic<sys::Nanoseconds> expected_until_{0};
  std::atomic<std::int64_t> unpageable_at_last_check_{0};
  std::atomic<std::int64_t> medium_growth_{0};

  // Only the monitor's thread uses the rest.
  bool has_started_prediction_ = false;
  int io_threads_ = 0;
  std::uint64_t activity_ = 0;  // touches and allocations so far
  sys::Nanoseconds quiet_since_ = 0;
  sys::Nanoseconds period_since_ = 0;
  std::size_t min_spare_in_period_ = 0;
};

inline constinit Global<BudgetMonitor> global_budget_monitor;
inline BudgetMonitor& budget_monitor() { return global_budget_monitor.get(); }

// That thread keeps SIGSEGV blocked, so what it allocates to start other threads must not be paged.
inline thread_local constinit bool is_monitor_thread = false;

// What the calling thread has asked of other allocators since its last check.
struct UnmanagedRequests {
  std::size_t bytes;
  std::size_t medium_bytes;  // the part of that in blocks which the heap could take
};
inline thread_local constinit UnmanagedRequests unmanaged_requests{};
inline constexpr std::size_t kBytesBetweenChecks = 4 * kMiB;
void check_unmanaged();

// Call this for each request that goes to another allocator. Unpageable memory can grow faster than
// the monitor's thread gets to run, so the thread that asks for it measures too, now and then.
inline void note_unmanaged(std::size_t size, std::size_t count = 1) {
  unmanaged_requests.bytes += size * count;
  if (size >= kSmallestMedium && size < kSmallestManaged) {
    unmanaged_requests.medium_bytes += size * count;
  }
  if (unmanaged_requests.bytes >= kBytesBetweenChecks) [[unlikely]] {
    check_unmanaged();
  }
}

}  // namespace ebbtide::preload
