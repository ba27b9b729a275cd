// The engine's parts, wired together. Each calls only those that stand above it here.
#pragma once

#include "residency/io_threads.hpp"
#include "residency/solo_gate.hpp"
#include "residency/subpage_faults.hpp"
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
  Subpages subpages{config, pages, storage.disk(), backend};
  SubpageRoom room{config, pages, policy, frames, storage.disk(), subpages, account};
  BatchPool batches{pages, storage.disk(), subpages};
  PackingChoice packings;
  Splitter splitter{config, pages, policy, storage, backend, subpages, room, batches, packings};
  SubpageSaver subpage_saver{pages, storage.disk(), subpages, room, batches, packings};
  SubpageLoader subpage_loader{pages, policy, storage, backend, subpages, room, batches, packings};
  Evictor evictor{config, pages, policy, frames, storage, shares, subpages, room, splitter};
  Reclaimer reclaimer{config,        pages,   policy,    frames,  shares,         subpages, room,
                      subpage_saver, evictor, io_signal, backend, storage.disk(), account};
  Loader loader{pages, policy, frames, storage, shares, subpage_loader, reclaimer, account};
  SubpageFaults subpage_faults{pages,          policy,    storage.disk(), subpages,       room,
                               subpage_loader, reclaimer, io_signal,      loader.stalls()};
  SoloGate solo_gate{pages, subpages, room, loader.stalls()};
  ReadAhead read_ahead{pages,   policy,    frames, subpage_loader,
                       evictor, reclaimer, loader, io_signal};
  IoThreads io_threads{pages, reclaimer, read_ahead, io_signal, account};
};

inline Status ResidencyParts::open(const ResidencyConfig& wanted) {
  config = wanted;
  const PagesOptions options{.has_open_queue = config.serves_faults,
                             .parks_unpinned = config.parks_unpinned,
                             .measures_move_time = config.measures_fault_gaps};
  if (!pages.open(options) || !frames.open() ||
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
  if (problem == nullptr) problem = subpages.check();
  return problem != nullptr ? problem : room.check();
}

}  // namespace ebbtide
