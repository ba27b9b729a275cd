// The library's constructor. It prepares the process to join its job later (process/join.hpp).
#include "preload/hooks/startup.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "ledger/ledger.hpp"
#include "ledger/protocol.hpp"
#include "platform/process.hpp"
#include "platform/sync.hpp"
#include "preload/engine/arena.hpp"
#include "preload/hooks/dma.hpp"
#include "preload/hooks/traps.hpp"
#include "preload/process/fallback.hpp"
#include "preload/signals/actions.hpp"
#include "preload/signals/threads.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/libc_code.hpp"
#include "preload/support/unpaged_callers.hpp"

namespace ebbtide::preload {
namespace {

// A thread that another library's constructor has started would never be trapped.
void trap_calls() {
  const char* wish = std::getenv("_EBBTIDE_PAGE_ALL");
  if (wish != nullptr && std::string_view(wish) == "off") return;
  if (!kCanTrapCalls) return;
  if (sys::thread_count() != 1) {
    return note_fallback("a library has started a thread too early for its calls to be trapped.");
  }
  const SignalsBlocked blocked;
  covers_every_call = start_trapping();
  if (!covers_every_call) note_fallback("the kernel or a sandbox refuses Syscall User Dispatch.");
  wrap_installed_handler(kCancelSignal);
}

void prepare_for_job(const JobReference& job) {
  Ledger::mark_preloaded(job.path, job.inode);
  find_libc_code();
  find_other_allocators();
  remember_preload_path();
  record_process_id();
  install_signal_handlers();
  trap_calls();
  register_thread();
  allow_dma_if_asked();
  install_fork_handlers();
  prepare_malloc();
  smallest_managed = job.smallest_managed;
}

__attribute__((constructor)) void start_up() {
  sys::gate = reinterpret_cast<sys::Gate>(look_up(RTLD_NEXT, "syscall"));
  resolve_hooks();
  if (read_job_variable()) prepare_for_job(job_reference());
  finish_startup();
}

}  // namespace
}  // namespace ebbtide::preload
