// The engine's parts, wired together. Each calls only those that stand above it here.
#pragma once

#include "residency/io_threads.hpp"
#include "residency/thread_gate.hpp"

namespace ebbtide {

struct ResidencyParts {
  ResidencyParts(Backend& memory, Ledger& ledger) : backend(memory), account(ledger) {}
  Status open(const ResidencyConfig& wanted);
  // Null if every part's invariants hold, else what is wrong. No page may be busy.
  const char* check();

  ResidencyConfig config;
  Backend& backend;
  Account account;
  IoSignal io_signal;
  Pages pages{backend, account};
  Policy policy{pages};
  Storage storage{pages, backend, account};
  Frames frames{config, pages, backend, account};
  ThreadGate gate{pages, frames, storage.disk(), account.ledger()};
  ForkShares shares{pages, policy, frames, storage, account};
  Subpages subpages{config, pages, policy, frames, storage.disk(), io_signal, backend};
  Evictor evictor{config, pages, policy, frames, storage, shares, subpages};
  Reclaimer reclaimer{config,   pages,   policy,    frames,  shares,
                      subpages, evictor, io_signal, backend, account};
  Loader loader{pages, policy, frames, storage, shares, subpages, reclaimer, account};
  ReadAhead read_ahead{pages, policy, frames, evictor, reclaimer, loader, io_signal};
  IoThreads io_threads{pages, reclaimer, read_ahead, io_signal, account};
};

inline Status ResidencyParts::open(const ResidencyConfig& wanted) {
  config = wanted;
  const PagesOptions options{.has_open_queue = config.serves_faults,
                             .parks_unpinned = config.parks_unpinned,
                             .measures_move_time = config.measures_fault_gaps};
  if (!pages.open(options) || !frames.open() || !subpages.open() ||
      !policy.prediction.open(backend.space(), backend.page_size())) {
    return {Failure::kMapping, ENOMEM};
  }
  EBBTIDE_TRY(storage.open(config.host_cache));
  EBBTIDE_TRY(account.open());
  frames.publish_fixed_frames();
  return {};
}

inline const char* ResidencyParts::check() {
  const char* problem = pages.check();
  if (problem == nullptr) problem = storage.check();
  if (problem == nullptr) problem = frames.check();
  return problem != nullptr ? problem : subpages.check();
}

}  // namespace ebbtide
