#include "residency/subpage_faults.hpp"

#include <cstring>

namespace ebbtide {

Status SubpageFaults::serve(Page& page, Address address, Access access, Stride& stride,
                            Outcome& outcome) {
  // Other threads may take the room that this one makes, and then a shorter run must do.
  constexpr int kRoundsForFullRun = 4;
  const StallMeter::Stall stall(stalls_);
  for (int failures = 0, rounds = 0;;) {
    outcome = Outcome::kNeedsWholePage;
    if (!wait_for_subpage(page, address, access)) return {};
    if (subpages_.table()[subpages_.id_at(page, address)].is_resident()) {
      outcome = Outcome::kWasResident;
      return {};
    }
    subpages_.forget_freed(page);
    if (loader_.is_wanted_whole(page) || disk_.is_nearly_full()) return {};
    stride.record_miss(address);
    const std::size_t free = room_.free();
    const SubpageLoader::Run run =
        loader_.choose_run(page, address, stride, rounds < kRoundsForFullRun ? SIZE_MAX : free);
    if (run.is_page_better || subpages_.table().entry(page.split_index).burst.is_dense()) {
      policy_.sparse_access.record_wrong_split(page, pages_.index(page));
      return {};
    }
    if (loader_.is_too_fine(stride, run) && SparseAccess::may_join_for_fine_walk(page)) return {};
    if (run.count > free) {
      ++rounds;
      const Status status = reclaimer_.make_room_for_subpages();
      if (!status.ok() && ++failures == kAttempts) return status;
      continue;
    }
    if (reclaimer_.needs_subpages_written()) io_.wake_one();
    outcome = Outcome::kLoaded;
    bool progress = false;
    const Status status = loader_.load(address, access, run, stride, progress);
    if (progress) return status;
    pages_.wait_for_change();
  }
}

Status SubpageFaults::zero(Page& page, Range part, bool& is_done) {
  const Range whole = part.inner(subpages_.size());
  is_done = whole.empty() || subpages_.zero(page, whole);
  if (is_done) pages_.promises().note_write(part.start);
  // The ends share their subpages with other blocks.
  for (Address start = part.start; is_done && start < part.end();) {
    if (whole.contains(start)) {
      start = whole.end();
      continue;
    }
    Stride no_stride;
    Outcome outcome = Outcome::kLoaded;
    EBBTIDE_TRY(serve(page, start, Access::kWrite, no_stride, outcome));
    is_done = outcome != Outcome::kNeedsWholePage;
    if (!is_done) break;
    // The lock keeps the subpage in memory, so this touch cannot fault.
    EBBTIDE_TRY(subpages_.reopen(subpages_.id_at(page, start), Access::kWrite));
    const Address end =
        std::min(round_down(start, subpages_.size()) + subpages_.size(), part.end());
    std::memset(bytes_at(start), 0, end - start);
    start = end;
  }
  return {};
}

// False if the page is no longer split, or must be joined for a write to a slot that a fork shares.
bool SubpageFaults::wait_for_subpage(Page& page, Address address, Access access) {
  while (page.state() == State::kSplit) {
    if (pages_.is_forking() || !Pages::can_share(page) ||
        subpages_.table()[subpages_.id_at(page, address)].is_in_transit) {
      pages_.wait_for_change();
      continue;
    }
    if (access != Access::kWrite) return true;
    if (!disk_.is_private(page.backing)) return false;
    pages_.promises().note_write(address);
    if (subpages_.access_for(subpages_.id_at(page, address), true) == Access::kWrite) return true;
    if (page.is_busy()) {
      pages_.wait_until_not_busy(page);
    } else {
      subpages_.allow_writes(page);
    }
  }
  return false;
}

}  // namespace ebbtide
