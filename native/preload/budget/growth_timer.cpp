#include "preload/budget/growth_timer.hpp"

#include <algorithm>
#include <utility>

#include "platform/process.hpp"
#include "platform/signals.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

struct ThreadTimer {
  bool is_decided;  // the thread has started its timer, or is not to have one
  std::optional<int> id;
  std::optional<std::int64_t> page_faults;  // the thread's count when it last measured
};
thread_local constinit ThreadTimer timer{};

// Its address tells our timers' signals from the program's.
constinit char marker = 0;

std::atomic<bool> is_suspended{false};
std::atomic<int> threads_measuring{0};

// All processors together fill a quarter of the headroom in this time.
sys::Nanoseconds period(const Ledger& ledger) {
  return std::clamp(ledger.settings().capabilities.time_to_fill(ledger.headroom() / 4),
                    sys::kMillisecond, kLongestRound);
}

}  // namespace

void start_growth_timer() {
  if (timer.is_decided || !has_joined() || is_vfork_child()) return;
  timer.is_decided = true;
  if (!engine().settings().capabilities.timers_never_interrupt_calls) return;
  timer.id = sys::start_thread_timer(SIGSEGV, &marker, period(engine().ledger));
}

void stop_growth_timer() {
  timer.is_decided = true;
  if (const std::optional<int> id = std::exchange(timer.id, std::nullopt)) sys::delete_timer(*id);
}

void suspend_growth_timers() {
  is_suspended = true;
  while (threads_measuring != 0) sys::sleep(sys::kMillisecond);
}

void resume_growth_timers() { is_suspended = false; }

void restart_growth_timer() {
  threads_measuring = 0;
  timer = {};
  start_growth_timer();
}

bool is_growth_timer(const siginfo_t& signal) {
  return signal.si_code == SI_TIMER && signal.si_value.sival_ptr == &marker;
}

void serve_growth_timer() {
  const std::optional<std::int64_t> page_faults = sys::minor_faults_of_thread();
  if (page_faults && std::exchange(timer.page_faults, page_faults) == page_faults) return;
  ++threads_measuring;
  if (!is_suspended) budget_monitor().check_with_signals_blocked();
  --threads_measuring;
}

}  // namespace ebbtide::preload
