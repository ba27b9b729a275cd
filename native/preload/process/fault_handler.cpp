#include "preload/process/fault_handler.hpp"

#include <ucontext.h>

#include "preload/budget/growth_timer.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/anonymous_access.hpp"
#include "preload/memory/inquiry.hpp"
#include "preload/signals/actions.hpp"
#include "preload/signals/frames.hpp"
#include "preload/signals/wakeups.hpp"
#include "preload/support/dispatch.hpp"
#include "preload/support/guarded_copy.hpp"

namespace ebbtide::preload {
namespace {

thread_local constinit FaultingThread faulting_thread{};
thread_local constinit std::uint32_t faults_of_thread = 0;

// The hardware has failed, or a mapped file has shrunk or cannot be read.
bool is_programs_bus_error(const siginfo_t& info) {
  return info.si_code != BUS_ADRERR || engine().residency.shows_file(address_of(info.si_addr));
}

// Reading a thread's clock takes a system call, so only some faults are timed.
bool serve_page(Address address, std::optional<Access> access) {
  constexpr std::uint32_t kOneIn = 7;
  JobTotals& totals = engine().ledger.totals();
  const bool is_timed = ++faults_of_thread % kOneIn == 0;
  const sys::Nanoseconds began = is_timed ? sys::thread_time() : 0;
  const std::int64_t read_before = totals.spill_read_bytes;
  bool served = false;
  require(engine().residency.fault(address, access, faulting_thread, served));
  if (is_timed) totals.engine_nanoseconds += kOneIn * (sys::thread_time() - began);
  if (served && totals.spill_read_bytes != read_before) note_wait(address);
  return served;
}

bool serve_in_zone(siginfo_t& info, std::optional<Access> access) {
  const Address address = address_of(info.si_addr);
  const anonymous::Fault fault = anonymous::examine_fault(address, access);
  if (fault == anonymous::Fault::kUnmapped || fault == anonymous::Fault::kProtected) {
    if (info.si_signo == SIGBUS) return true;  // the page has been joined since, so try again
    info.si_code = fault == anonymous::Fault::kUnmapped ? SEGV_MAPERR : SEGV_ACCERR;
    return false;
  }
  return (fault == anonymous::Fault::kPaged && serve_page(address, access)) ||
         !anonymous::fault_repeats(address);
}

// False if the signal is not the engine's. The kernel gives a handler fresh floating-point state
// and puts back the thread's, so only errno is left to keep.
bool serve(siginfo_t& info, ucontext_t& context) {
  const sys::KeepErrno keep;
  if (is_managed(bytes_at(free_stack_top(context)))) anonymous::keep_stack(free_stack_top(context));
  if (is_growth_timer(info)) {
    give_way_to_programs_signal(context);
    serve_growth_timer();
    return true;
  }
  if (is_report_of_paged_stack(info)) return true;
  if (info.si_code <= 0 || !is_managed(info.si_addr)) return false;
  require_registered();
  if (info.si_signo == SIGBUS && is_programs_bus_error(info)) return false;
  std::optional<Access> access;
  if (const std::optional<bool> wrote = was_write(context)) {
    access = *wrote ? Access::kWrite : Access::kRead;
  }
  if (anonymous::is_in_zone(info.si_addr)) return serve_in_zone(info, access);
  return serve_page(address_of(info.si_addr), access);
}

}  // namespace

void on_fault(int, siginfo_t* info, void* raw_context) {
  auto* context = static_cast<ucontext_t*>(raw_context);
  ensure_signal_stack(*context);
  const bool is_called_by_kernel = IS_CALLED_BY_KERNEL(raw_context);
  if (!serve(*info, *context) && !(info->si_code > 0 && abandon_guarded_copy(*context))) {
    pass_on(info, context, is_called_by_kernel);
  }
  if (is_called_by_kernel && pages_all_memory()) return_from_signal(context);
}

}  // namespace ebbtide::preload
