#include "backend/accelerator/page_mappings.hpp"

#include <algorithm>
#include <cassert>
#include <cerrno>

namespace ebbtide {

bool PageMappings::open(Range space, std::size_t page_size) {
  if (!states_.grow(space.size / page_size)) return false;
  space_ = space;
  page_size_ = page_size;
  return true;
}

Status PageMappings::map(Address page, Accelerator::Physical memory) {
  const Locked locked(lock_);
  if (state_of(page) == State::kAwaitsUnmapping) EBBTIDE_TRY(finish(State::kAwaitsUnmapping));
  assert(state_of(page) == State::kUnmapped);
  if (defers()) {
    EBBTIDE_TRY(accelerator_.map({page, page_size_}, memory));
    defer(page, State::kAwaitsAccess);
  } else {
    EBBTIDE_TRY(accelerator_.map_with_access({page, page_size_}, memory, peers_));
    state_of(page) = State::kMapped;
  }
  return {};
}

Status PageMappings::unmap(Address page) {
  const Locked locked(lock_);
  if (state_of(page) == State::kUnmapped) return {};
  if (defers()) {
    defer(page, State::kAwaitsUnmapping);
  } else {
    EBBTIDE_TRY(accelerator_.unmap({page, page_size_}));
    state_of(page) = State::kUnmapped;
  }
  return {};
}

void PageMappings::unmap_all() {
  begin_batch();
  for (Address page = space_.start; page != space_.end(); page += page_size_) {
    static_cast<void>(unmap(page));
  }
  static_cast<void>(end_batch());
}

void PageMappings::begin_batch() {
  const Locked locked(lock_);
  ++open_batches_;
}

Status PageMappings::end_batch() {
  const Locked locked(lock_);
  assert(open_batches_ != 0);
  --open_batches_;
  EBBTIDE_TRY(finish(State::kAwaitsUnmapping));
  EBBTIDE_TRY(finish(State::kAwaitsAccess));
  deferred_.clear();
  return {};
}

Status PageMappings::finish_unmapping() {
  const Locked locked(lock_);
  return finish(State::kAwaitsUnmapping);
}

// If this fails, the peer is not named again, so that the device goes on working without it.
Status PageMappings::admit_peer(int index) {
  if (!accelerator_.is_reachable_from(index)) return {Failure::kMapping, ENOTSUP};
  const Locked locked(lock_);
  std::vector<int> peers = peers_;
  peers.push_back(index);
  for (Address page = space_.start; page != space_.end();) {
    const Range run = run_from(page, State::kMapped);
    if (!run.empty()) EBBTIDE_TRY(accelerator_.grant_access(run, peers));
    page += std::max(run.size, page_size_);
  }
  peers_ = std::move(peers);
  return {};
}

void PageMappings::defer(Address page, State state) {
  state_of(page) = state;
  deferred_.push_back(page);
}

Range PageMappings::run_from(Address page, State state) {
  Range run{page, 0};
  while (run.end() != space_.end() && state_of(run.end()) == state) run.size += page_size_;
  return run;
}

Status PageMappings::finish(State awaited) {
  const bool unmaps = awaited == State::kAwaitsUnmapping;
  std::ranges::sort(deferred_);
  for (const Address page : deferred_) {
    const Range run = run_from(page, awaited);
    if (run.empty()) continue;
    EBBTIDE_TRY(unmaps ? accelerator_.unmap(run) : accelerator_.grant_access(run, peers_));
    std::fill_n(&state_of(page), run.size / page_size_, unmaps ? State::kUnmapped : State::kMapped);
  }
  return {};
}

}  // namespace ebbtide
