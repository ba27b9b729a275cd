// The two ways by which a page comes back: a fault and a pin.
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::fault(Address address, std::optional<Access> access, FaultingThread& thread,
                        bool& served) {
  const Locked locked(pages.lock());
  served = is_near_live_bytes(address);
  if (!served) return {};
  JobTotals& totals = account.ledger().totals();
  ++totals.faults;
  Page& page = pages.at(address);
  if (const std::uint8_t inquiry = totals.inquiry.number;
      std::exchange(page.history.inquiry, inquiry) != inquiry) {
    totals.inquiry.touched_bytes += static_cast<std::int64_t>(pages.page_size());
  }
  if (page.state() == State::kSplit) solo_gate.enter(thread.solo_misses);
  const bool is_timed =
      config.measures_fault_gaps && policy.is_watching() && page.state() != State::kSplit;
  if (is_timed && page.state() != State::kAttached) {
    thread.fault_rate.begin_fault(sys::thread_time(),
                                  {storage.disk().scan_time(), pages.move_time()});
  }
  gate.enter(thread.recent_faults, page);
  Status status;
  bool needs_whole_page = true;
  for (int recoveries = 0; page.state() == State::kSplit;) {
    status = fault_on_subpage(page, address, access, thread, served, needs_whole_page);
    if (!reclaimer.recover_mappings(status, recoveries)) break;
    status = {};
    thread.last_address = 0;  // the touch has not failed again
  }
  if (status.ok() && needs_whole_page)
    status = fault_on_page(page, address, access, thread, served);
  gate.leave(thread.recent_faults);
  check_if_due();
  if (is_timed) thread.fault_rate.end_fault(sys::thread_time());
  return status;
}

// Vector code reads a little past its arrays. Anything further off is a wild pointer.
bool Residency::is_near_live_bytes(Address address) {
  constexpr std::size_t kOverrun = 4 * kKiB;
  const auto is_live = [&](Address near) {
    return backend.space().contains(near) && !pages.is_free(pages.at(near));
  };
  return is_live(address) || is_live(address - kOverrun) || is_live(address + kOverrun);
}

Status Residency::fault_on_subpage(Page& page, Address address, std::optional<Access> reported,
                                   FaultingThread& thread, bool& served, bool& needs_whole_page) {
  using Outcome = SubpageFaults::Outcome;
  Access access = reported.value_or(Access::kRead);
  Outcome outcome = Outcome::kLoaded;
  EBBTIDE_TRY(subpage_faults.serve(page, address, access, thread.stride, outcome));
  if (outcome == Outcome::kWasResident) {
    // A touch that fails twice is a write. If writes were allowed already, it is a crash.
    const bool is_repeated = thread.repeats(address, page);
    served = !is_repeated || !subpages.table()[subpages.id_at(page, address)].is_dirty;
    if (access == Access::kRead && (is_repeated || !reported)) {
      access = Access::kWrite;
      EBBTIDE_TRY(subpage_faults.serve(page, address, access, thread.stride, outcome));
    }
  }
  needs_whole_page = outcome == Outcome::kNeedsWholePage;
  return outcome == Outcome::kWasResident ? subpages.reopen(subpages.id_at(page, address), access)
                                          : Status{};
}

Status Residency::fault_on_page(Page& page, Address address, std::optional<Access> reported,
                                FaultingThread& thread, bool& served) {
  const bool is_readable = page.state() == State::kAttached || page.state() == State::kLent;
  Access access = reported.value_or(is_readable ? Access::kWrite : Access::kRead);
  if (Loader::is_accessible(page, access)) {
    // Another thread got here first, unless the same touch fails again with nothing changed.
    if (!thread.repeats(address, page)) return {};
    served = !Loader::is_accessible(page, Access::kWrite);
    if (!served) return {};
    access = Access::kWrite;
  }
  policy.livelock_guard.begin_fault(&thread, pages.index(page), sys::now(),
                                    response_time(account.ledger().totals()));
  if (page.state() != State::kAttached && !std::exchange(page.history.is_touch_recorded, true)) {
    const bool is_step = subpage_loader.is_wide_step(thread.stride, address);
    record_touch(page, address, access,
                 is_step                         ? Use::kStep
                 : thread.fault_rate.is_sparse() ? Use::kSparse
                                                 : Use::kDense);
  } else if (access == Access::kWrite) {
    policy.prediction.trace(EventKind::kFirstWrite, {address, 0});
  }
  const Status status = loader.make_accessible(page, access);
  page.history.is_touch_recorded = false;
  // A read past a block's end lands on a free page, which must stay until the instruction is done.
  if (page.queue() == Queue::kFree) pages.enqueue(page, Queue::kOpen);
  if (reclaimer.needs_write_behind()) io_signal.wake_one();
  policy.livelock_guard.end_fault(&thread, sys::now());
  return status;
}

// Tells the policy, hides the pages that leave the window, and starts reading ahead.
void Residency::record_touch(Page& page, Address address, Access access, Use use) {
  const bool was_foreseen =
      policy.record_touch(page, address, access, frames.evictable(), use != Use::kDense);
  if (use == Use::kStep) SparseAccess::record_step(page);
  if (!policy.is_watching()) return;
  while (Page* oldest = policy.replacement.next_to_hide()) {
    if (oldest == &page || !pages.hide(*oldest).ok()) break;
    pages.enqueue_as_used(*oldest);
  }
  if (!policy.has_evicted() || use == Use::kStep) return;
  if (policy.prediction.follower().guides_read_ahead()) read_ahead.request_by_plan();
  if (!was_foreseen && config.serves_faults) read_ahead.request_run_after(page);
}

Status Residency::pin(std::span<const PinRequest> requests, std::size_t limit) {
  const Locked locked(pages.lock());
  const auto for_each_page = [&](auto visit) {
    for (const PinRequest& request : requests) {
      for (Page& page : pages.under(request.range)) visit(page, request);
    }
  };
  const std::size_t pinned_before = pages.pinned_count();
  for_each_page([&](Page& page, const PinRequest&) { pages.add_pin(page); });
  Status status;
  if (pages.pinned_count() > std::max(pinned_before, limit / pages.page_size())) {
    status = {Failure::kNoRoom};
  } else {
    frames.publish_fixed_frames();
    // The I/O threads start on the later pages while this thread reads the first.
    std::size_t absent = 0;
    for_each_page([&](Page& page, const PinRequest&) {
      if (page.state() == State::kAbsent && absent++ != 0 && policy.has_evicted()) {
        read_ahead.request(page);
      }
    });
    for_each_page([&](Page& page, const PinRequest& request) {
      record_touch(page, std::max(pages.address(page), request.range.start), request.access,
                   Use::kDense);
      if (page.has_frame() && !page.is_busy()) pages.enqueue(page, Queue::kPinned);
    });
    backend.begin_batch();
    for_each_page([&](Page& page, const PinRequest& request) {
      if (status.ok()) status = loader.make_accessible(page, request.access);
    });
    if (const Status ended = backend.end_batch(); status.ok()) status = ended;
    if (reclaimer.needs_write_behind()) io_signal.wake_one();
  }
  if (!status.ok()) {
    for_each_page([&](Page& page, const PinRequest&) { pages.drop_pin(page); });
    frames.publish_fixed_frames();
  }
  return status;
}

void Residency::unpin(std::span<const PinRequest> requests) {
  const Locked locked(pages.lock());
  for (const PinRequest& request : requests) {
    for (Page& page : pages.under(request.range)) pages.drop_pin(page);
  }
  frames.publish_fixed_frames();
  check_if_due();
}

Status Residency::wire(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_usable(page);  // or a fork under way could share the wired frame
    if (pages.wire(page)) frames.publish_fixed_frames();
    if (page.state() == State::kLent && page.backing.kind == Backing::Kind::kFile) {
      EBBTIDE_TRY(pages.hand_to_kernel(page));
    }
    EBBTIDE_TRY(loader.make_accessible(page, Access::kWrite));
  }
  return {};
}

Status Residency::join(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    pages.wait_until_usable(page);
    if (page.state() == State::kSplit) EBBTIDE_TRY(loader.make_accessible(page, Access::kWrite));
  }
  return {};
}

void Residency::prefetch(Range range) {
  const Locked locked(pages.lock());
  for (Page& page : pages.under(range)) {
    if (page.queue() == Queue::kReady || page.queue() == Queue::kOffloading) {
      policy.replacement.record_fetch(page);
      pages.enqueue(page, Queue::kFetched);
    } else if (pages.has_valid_backing(page) && page.backing.needs_transfer()) {
      read_ahead.request(page);
    }
  }
}

Status Residency::load(Range range, std::size_t limit) {
  prefetch(range);
  const Locked locked(pages.lock());
  // Fetched pages are the last to be evicted, so one page of the range does not push another out.
  for (Page& page : pages.under(range)) {
    if (std::ranges::count(kEvictableQueues, page.queue()) == 0) continue;
    policy.replacement.record_fetch(page);
    pages.enqueue(page, Queue::kFetched);
  }
  for (Page& page : pages.under(range)) {
    pages.wait_until_usable(page);
    const bool has_contents = pages.has_valid_backing(page) && page.backing.needs_transfer();
    if (page.state() != State::kAbsent || !has_contents) continue;
    if (pages.pinned_count() >= limit / pages.page_size()) break;
    pages.add_pin(page);  // so that other pins leave a frame for it
    const Status filled = loader.fill(page, std::nullopt);
    pages.drop_pin(page);
    EBBTIDE_TRY(filled);
    pages.enqueue(page, Queue::kFetched);
  }
  return {};
}

bool Residency::is_writable(Range range) {
  return std::ranges::all_of(pages.under(range), &Page::is_writable);
}

bool Residency::is_wired(Range range) {
  return std::ranges::any_of(pages.under(range), &Page::is_wired);
}

}  // namespace ebbtide
