// The paging engine as it lives inside a program under `ebbtide run`, and the way into it.
//
// The order of all locks in the process, outermost first:
//
//   1. libc's list of streams   Only fork's handlers take it.
//   2. the join lock            Held to join the job, and across a fork (process/join.hpp).
//      the shards' locks        Only a fork holds one with another lock (memory/slabs.hpp).
//   3. the regions lock         Held with every signal but faults blocked (memory/regions.hpp).
//   4. the sites lock           Only while tracing, and never held with 5 (python/lines.hpp).
//   5. the pool lock            Held with the program's handlers deferred (memory/heap.hpp).
//   6. the residency lock       Held with every signal blocked. Its inner locks follow.
//
// glibc's fork() then takes its allocator's locks, while the forking thread holds all but 4.
//
// The handler of SIGSEGV and SIGBUS serves faults and growth timers, and takes only the residency
// lock. So it may interrupt a holder of any other, and every other way to that lock must block both
// (EngineCall). Beware that libc's mask functions are hooked, and unblock them again.
// The first touch of an anonymous mapping's page takes 3 and 5 too, and no holder makes one.
// The handler of SIGSYS takes what the trapped call's hook would (hooks/traps.hpp).
// The program's own handlers never run while their thread holds one of 2 to 6, or a lock of the
// next allocator (signals/deferral.hpp).
#pragma once

#include "backend/host/host_backend.hpp"
#include "ledger/protocol.hpp"
#include "preload/engine/failures.hpp"
#include "preload/engine/fork_mark.hpp"
#include "preload/engine/masked_backend.hpp"
#include "preload/engine/paged_stack.hpp"
#include "preload/support/global.hpp"
#include "residency/residency.hpp"

namespace ebbtide::preload {

struct Engine {
  Ledger ledger;
  HostBackend backend;
  MaskedBackend masked_backend{backend};
  Residency residency{masked_backend, ledger};
  ForkMark fork_mark;
  // Changes in the child of each fork, where the pins and claims of the parent do not apply.
  std::uint32_t fork_generation = 0;

  // These two need signals blocked.
  Status open(const JobReference& job);
  void start_prediction();

  const JobSettings& settings() const { return ledger.settings(); }
  std::size_t page_size() const { return backend.page_size(); }
};

inline constinit Global<Engine> global_engine;
inline Engine& engine() { return global_engine.get(); }

// Blocks signals for a scope, as any call that takes the residency lock needs outside the fault
// handler. It stops a child that was made without the fork handlers.
class EngineCall {
 public:
  EngineCall() { require_registered(); }
  Residency* operator->() const { return &engine().residency; }

 private:
  StackKept stack_;
  SignalsBlocked blocked_;
};

}  // namespace ebbtide::preload
