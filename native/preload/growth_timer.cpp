#include "preload/growth_timer.hpp"

#include <sys/resource.h>
#include <sys/syscall.h>

#include <algorithm>
#include <ctime>

#include "ledger/timing.hpp"
#include "preload/process.hpp"
#include "preload/signals.hpp"

namespace ebbtide::preload {
namespace {

struct ThreadTimer {
  bool has_started;
  bool exists;
  int id;
  long page_faults;  // the thread's count when it last measured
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
  if (timer.has_started || !has_joined() || is_vfork_child()) return;
  timer.has_started = true;
  if (!process().settings().capabilities.timers_spare_system_calls) return;
  sigevent event{};
  event.sigev_notify = SIGEV_THREAD_ID;
  event.sigev_signo = SIGSEGV;
  event.sigev_value.sival_ptr = &marker;
  event._sigev_un._tid = static_cast<pid_t>(sys::call(SYS_gettid));
  timer.exists = sys::call(SYS_timer_create, CLOCK_THREAD_CPUTIME_ID, &event, &timer.id) == 0;
  const timespec every{0, period(process().ledger)};
  const itimerspec setting{every, every};
  if (timer.exists) sys::call(SYS_timer_settime, timer.id, 0, &setting, nullptr);
}

void stop_growth_timer() {
  timer.has_started = true;
  if (std::exchange(timer.exists, false)) sys::call(SYS_timer_delete, timer.id);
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

bool serve_growth_timer(const siginfo_t& signal) {
  if (signal.si_code != SI_TIMER || signal.si_value.sival_ptr != &marker) return false;
  rusage usage{};
  sys::call(SYS_getrusage, RUSAGE_THREAD, &usage);
  if (std::exchange(timer.page_faults, usage.ru_minflt) == usage.ru_minflt) return true;
  ++threads_measuring;
  if (!is_suspended) process().budget_monitor.hold_if_overdrawn();
  --threads_measuring;
  return true;
}

}  // namespace ebbtide::preload
