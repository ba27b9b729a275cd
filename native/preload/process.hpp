// The engine as it lives inside a program under `ebbtide run`.
//
// Locks, outermost first: libc's list of streams (only at a fork), the file mappings' lock, the
// pool lock, then the residency engine's. The fault handler takes only the last, so it may
// interrupt a holder of the others; every other way into the engine blocks signals (EngineCall).
// The program's handlers never run on top of these or of the next allocator's (SignalsDeferred).
#pragma once

#include "backend/host/host_backend.hpp"
#include "preload/budget_monitor.hpp"
#include "preload/file_mappings.hpp"
#include "preload/fork_mark.hpp"
#include "preload/heap.hpp"
#include "residency/residency.hpp"

namespace ebbtide::preload {

// Never destroyed: exit handlers and other threads use managed memory to the very end.
struct Process {
  Ledger ledger;
  HostBackend backend;
  Residency residency{backend, ledger};
  std::optional<Heap> opened_heap;
  FileMappings mappings;
  BudgetMonitor budget_monitor{*this};
  ForkMark fork_mark;

  Heap& heap() { return *opened_heap; }  // NOLINT(bugprone-unchecked-optional-access)
  const JobSettings& settings() const { return ledger.settings(); }
  std::size_t page_size() const { return backend.page_size(); }
  void start_prediction();  // with signals blocked
};

inline constexpr const char* kJobVariable = "EBBTIDE_JOB";

// Written once, when the process joins the job.
extern std::atomic<Address> arena_start;
extern std::atomic<std::size_t> arena_size;
// Smaller blocks are left to the next allocator. SIZE_MAX outside a job.
extern std::atomic<std::size_t> smallest_managed;

inline Range arena() {
  const std::size_t size = arena_size.load(std::memory_order_acquire);
  return {arena_start.load(std::memory_order_relaxed), size};
}
inline bool is_managed(const volatile void* pointer) {
  return arena().contains(address_of(pointer));
}
inline bool has_joined() { return !arena().empty(); }

// For a process that has joined.
Process& process();
// Joins the job at the first call; small programs never do. Null if there is none to join.
Process* join();
// Whether our constructor has run. Other libraries' run before it.
bool has_arrived();
// The value of kJobVariable when the process started, or null.
const char* job_reference();
// What libc and the loader allocate for themselves reaches the kernel past our hooks.
bool is_libc(const void* code);

// Brackets any call into the residency engine from outside the fault handler.
class EngineCall {
 public:
  EngineCall();
  Residency* operator->() const { return &process().residency; }

 private:
  SignalsBlocked blocked_;
};

}  // namespace ebbtide::preload
