// The library's constructor. It prepares the process to join its job later (process/join.hpp).
#include "preload/hooks/startup.hpp"

#include <dlfcn.h>

#include <cstdlib>
#include <string_view>

#include "ledger/ledger.hpp"
#include "ledger/protocol.hpp"
#include "preload/engine/arena.hpp"
#include "preload/signals/threads.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/libc_code.hpp"
#include "preload/support/unpaged_callers.hpp"

namespace ebbtide::preload {
namespace {

void prepare_for_job(const JobReference& job) {
  Ledger::mark_preloaded(job.path, job.inode);
  find_libc_code();
  find_other_allocators();
  remember_preload_path();
  record_process_id();
  install_signal_handlers();
  register_thread();
  install_fork_handlers();
  const char* wish = std::getenv("_EBBTIDE_PAGE_ALL");
  covers_every_call = wish != nullptr && std::string_view(wish) == "on";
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
