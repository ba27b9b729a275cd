#include "preload/engine/engine.hpp"

#include <algorithm>
#include <bit>

namespace ebbtide::preload {
namespace {

Status open_backend(HostBackend& backend, const JobSettings& settings) {
  const auto page = static_cast<std::size_t>(settings.page_size);
  const auto budget = static_cast<std::size_t>(settings.max_budget);
  // The space is generous, because holes cost nothing, and blocks of zeros can be far larger than
  // the budget and the disk together.
  constexpr std::size_t kMaxPages = std::size_t{1} << 22;
  std::size_t space = std::max(4 * (budget + settings.slots * page), 512 * kGiB);
  space = std::bit_floor(std::min({space, kMaxPages * page, 8 * kTiB}));
  while (true) {
    const Status status = backend.open({.page_size = page,
                                        .space_bytes = space,
                                        .max_frames = (2 * budget + kGiB) / page,
                                        .numa_node = settings.numa_node,
                                        .may_go_unreserved = true});
    space /= 2;  // the kernel may have fewer address bits
    if (status.ok() || space < std::max(2 * budget, 16 * kGiB)) return status;
  }
}

}  // namespace

Status Engine::open(const JobReference& job) {
  EBBTIDE_TRY(ledger.open(job.path, job.inode));
  EBBTIDE_TRY(open_backend(backend, settings()));
  EBBTIDE_TRY(fork_mark.set());
  EBBTIDE_TRY(
      residency.open({.serves_faults = true,
                      .floor = kFloorFrames,
                      .ceiling = settings().max_unpinned_frames,
                      .host_cache = {},
                      .measures_fault_gaps = true,
                      .max_split_pages = kSplitsPerFrame * settings().max_budget / page_size(),
                      .mapped_subpage_size = settings().mapped_subpage_size,
                      .max_mapped_subpages = settings().max_mapped_subpages,
                      .splits_regardless = settings().splits_regardless}));
  backend.open_subpages(settings().best_subpage_method);
  if (settings().tracing) start_prediction();
  if (!residency.promises().open(backend.space(), page_size())) return {Failure::kMapping, ENOMEM};
  return {};
}

// A process that cannot open its journal runs without plans.
void Engine::start_prediction() {
  static_cast<void>(
      residency.start_prediction(settings().journals_path.data(), settings().tracing));
}

}  // namespace ebbtide::preload
