// Bringing pages in. Faults and pins both end in bring().
#include "residency/residency.hpp"

namespace ebbtide {

Status Residency::fault(Address address, std::optional<Access> access, FaultingThread& thread,
                        bool& served) {
  const Locked locked(lock_);
  served = is_near_live_bytes(address);
  if (!served) return {};
  ++account_.ledger().totals().faults;
  Page& page = table_.at(address);
  const bool is_timed = config_.times_faults && is_watching();
  if (is_timed && page.state != State::kAttached) {
    thread.fault_rate.begin_fault(sys::thread_time(), {tiers_.scan_time(), move_time_.value()});
  }
  Status status;
  while (page.state == State::kSplit) {
    status = fault_on_piece(page, address, access, thread, served);
    if (!retreat_from(status)) break;
    status = {};
  }
  if (status.ok() && page.state != State::kSplit) {
    status = serve(page, address, access, thread, served);
  }
  check_if_due();
  if (is_timed) thread.fault_rate.end_fault(sys::thread_time());
  return status;
}

Status Residency::serve(Page& page, Address address, std::optional<Access> reported,
                        FaultingThread& thread, bool& served) {
  const bool readable = page.state == State::kAttached || page.state == State::kLent;
  Access access = reported.value_or(readable ? Access::kWrite : Access::kRead);
  if (already_allows(page, access)) {
    // Another thread got here first, unless the same touch fails again with nothing changed.
    if (!thread.repeats(address, page)) return {};
    served = !already_allows(page, Access::kWrite);
    if (!served) return {};
    access = Access::kWrite;
  }
  policy_.favour().begin_fault(&thread, table_.index(page), sys::now(),
                               response_time(account_.ledger().totals()));
  if (page.state != State::kAttached && !std::exchange(page.noticed, true)) {
    notice(page, address, access, thread.fault_rate.is_sparse());
  } else if (access == Access::kWrite) {
    prediction_.trace(EventKind::kFirstWrite, {address, 0});
  }
  const Status status = bring(page, access);
  page.noticed = false;
  // An overrun's page is dead, yet must stay until the instruction has its other pages.
  if (page.queue == Queue::kDead) file(page, Queue::kOpen);
  if (needs_cleaning()) wake_io_thread();
  policy_.favour().end_fault(&thread, sys::now());
  return status;
}

// Vector code reads a little past its arrays. Anything further off is a wild pointer.
bool Residency::is_near_live_bytes(Address address) {
  constexpr std::size_t kOverrun = 4 * kKiB;
  const auto is_live = [&](Address near) {
    return backend_.space().contains(near) && !use(table_.at(near)).is_free();
  };
  return is_live(address) || is_live(address - kOverrun) || is_live(address + kOverrun);
}

bool Residency::already_allows(const Page& page, std::optional<Access> access) const {
  if (page.state == State::kForeign || page.writable) return true;
  return access == Access::kRead && (page.state == State::kAttached || page.state == State::kLent);
}

Status Residency::pin(std::span<const PinRequest> requests, std::size_t limit) {
  const Locked locked(lock_);
  const auto for_each_page = [&](auto visit) {
    for (const PinRequest& request : requests) {
      for (Page& page : table_.under(request.range)) visit(page, request.access);
    }
  };
  const std::size_t pinned_before = pinned_pages_;
  for_each_page([&](Page& page, Access) { add_pin(page); });
  Status status;
  if (pinned_pages_ > pinned_before && pinned_pages_ > limit / table_.page_size()) {
    status = {Failure::kNoRoom};
  } else {
    publish_pins();
    std::size_t absent = 0;
    // The movers start on the later pages while this thread takes the first.
    for_each_page([&](Page& page, Access) {
      if (page.state == State::kAbsent && absent++ != 0 && has_evicted_) want(page);
    });
    for (const PinRequest& request : requests) {
      for (Page& page : table_.under(request.range)) {
        notice(page, std::max(table_.address(page), request.range.start), request.access, false);
        if (page.has_frame() && !page.busy) file(page, Queue::kPinned);
      }
    }
    for_each_page([&](Page& page, Access access) {
      if (status.ok()) status = bring(page, access);
    });
    if (needs_cleaning()) wake_io_thread();
  }
  if (!status.ok()) {
    for_each_page([&](Page& page, Access) { drop_pin(page); });
    publish_pins();
  }
  return status;
}

void Residency::unpin(std::span<const PinRequest> requests) {
  const Locked locked(lock_);
  for (const PinRequest& request : requests) {
    for (Page& page : table_.under(request.range)) drop_pin(page);
  }
  publish_pins();
  check_if_due();
}

Status Residency::wire(Range range) {
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    wait_until_idle(page);
    if (!page.wired.exchange(true)) {
      ++wired_pages_;
      add_pin(page);
      publish_pins();
    }
    if (page.state == State::kLent && page.home.kind == Backing::Kind::kFile) {
      EBBTIDE_TRY(backend_.hand_to_kernel({table_.address(page), page.home.bytes}));
      set_state(page, State::kForeign);
    }
    EBBTIDE_TRY(bring(page, Access::kWrite));
  }
  return {};
}

void Residency::prefetch(Range range) {
  const Locked locked(lock_);
  for (Page& page : table_.under(range)) {
    if (page.queue == Queue::kReady || page.queue == Queue::kLeaving) {
      policy_.stamp_fetched(page);
      file(page, Queue::kFetched);
    } else if (has_contents(page) && page.home.needs_transfer()) {
      want(page);
    }
  }
}

bool Residency::is_writable(Range range) {
  return std::ranges::all_of(table_.under(range), [](const Page& page) {
    return page.writable.load(std::memory_order_relaxed);
  });
}

bool Residency::is_wired(Range range) {
  return std::ranges::any_of(table_.under(range),
                             [](const Page& page) { return page.wired.load(); });
}

Status Residency::bring(Page& page, Access access) {
  while (true) {
    const Status status = try_to_bring(page, access);
    if (!retreat_from(status)) return status;
  }
}

Status Residency::try_to_bring(Page& page, Access access) {
  while (true) {
    if (page.busy || forking_) {
      const Stall stall(*this);
      changed_.wait(lock_);
      continue;
    }
    if (already_allows(page, access)) {
      if (page.has_frame()) file_as_used(page);
      return {};
    }
    if (page.is_out_of_reach()) {
      EBBTIDE_TRY(attach(page, access));
    } else if (page.state == State::kSplit) {
      const Stall stall(*this);
      EBBTIDE_TRY(join(page));
    } else if (page.state == State::kAttached) {
      EBBTIDE_TRY(page.frozen && !thaw(page) ? copy_on_write(page) : allow_writes(page));
    } else if (page.state == State::kLent) {
      EBBTIDE_TRY(copy_on_write(page));
    } else if (access == Access::kWrite || !lend_zeros(page)) {
      const Stall stall(*this);
      EBBTIDE_TRY(fill(page, std::nullopt));
    }
  }
}

// A clean page is read-only until its first write, so that it can be dropped without a transfer.
// So is a dirty one while tracing, since at another budget it might have been clean.
Status Residency::attach(Page& page, Access access) {
  const bool writable =
      !page.frozen && (access == Access::kWrite || (page.dirty && !prediction_.is_tracing()));
  const Access allowed = writable ? Access::kWrite : Access::kRead;
  EBBTIDE_TRY(page.state == State::kHidden
                  ? backend_.protect(page.frame, table_.address(page), allowed)
                  : backend_.attach(page.frame, table_.address(page), allowed));
  set_state(page, State::kAttached, writable);
  if (writable) soil(page);
  file_as_used(page);
  return {};
}

Status Residency::allow_writes(Page& page) {
  EBBTIDE_TRY(backend_.protect(page.frame, table_.address(page), Access::kWrite));
  set_state(page, State::kAttached, true);
  soil(page);
  return {};
}

bool Residency::lend_zeros(Page& page) {
  // Each loan can cost a page table and a mapping.
  constexpr std::size_t kMaxLoans = 512;
  if (page.home.kind != Backing::Kind::kZeros || !has_contents(page)) return false;
  if (table_.size(Queue::kLentZeros) >= std::clamp<std::size_t>(max_units_ / 4, 4, kMaxLoans)) {
    Page& oldest = *table_.oldest(Queue::kLentZeros);
    if (oldest.pins != 0 || !withdraw_loan(oldest).ok()) table_.move(oldest, Queue::kLentZeros);
  }
  if (!backend_.lend_zeros(table_.address(page))) return false;
  set_state(page, State::kLent);
  table_.move(page, Queue::kLentZeros);
  return true;
}

// Takes an absent page to parked, in the given frame or in one that it obtains.
Status Residency::fill(Page& page, std::optional<Frame> frame) {
  Status status;
  {
    const Busy busy(*this, page);
    if (!frame) EBBTIDE_TRY(obtain_frame(frame.emplace()));
    if (!has_contents(page)) tiers_.release(page.home);
    const Backing home = page.home;
    const Unlocked unlocked(lock_);
    status = tiers_.load(*frame, home);
  }
  if (!status.ok()) {
    keep_idle(*frame);
    return status;
  }
  page.frame = *frame;
  // Garbage too must read the same twice, so it is saved like any write.
  page.dirty = page.home.kind == Backing::Kind::kNone;
  set_out_of_reach(page, State::kParked);
  policy_.stamp_fetched(page);
  file(page, Queue::kFetched);
  return {};
}

// Gives a lent or frozen page a frame of its own. It stays readable throughout.
Status Residency::copy_on_write(Page& page) {
  const Stall stall(*this);
  const Address address = table_.address(page);
  Backing source = page.home;
  if (page.frozen) {
    source = {Backing::Kind::kCaller, 0, 0, static_cast<std::uint32_t>(table_.page_size()),
              address};
  }
  const Queue queue = page.queue;
  Frame frame = 0;
  Status status;
  {
    const Busy busy(*this, page);
    status = obtain_frame(frame);
    if (status.ok()) {
      {
        const Unlocked unlocked(lock_);
        status = tiers_.load(frame, source);
      }
      if (status.ok()) status = backend_.attach(frame, address, Access::kWrite);
      if (!status.ok()) keep_idle(frame);
    }
  }
  if (!status.ok()) {
    table_.move(page, queue);
    return status;
  }
  if (page.frozen) drop_frozen_frame(page);
  page.frame = frame;
  set_state(page, State::kAttached, true);
  soil(page);
  file_as_used(page);
  return {};
}

}  // namespace ebbtide
