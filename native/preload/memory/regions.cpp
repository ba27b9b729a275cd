#include "preload/memory/regions.hpp"

#include <sys/mman.h>

#include <algorithm>
#include <csignal>
#include <cstring>

#include "platform/files.hpp"
#include "platform/memory.hpp"
#include "platform/signals.hpp"
#include "preload/budget/monitor.hpp"
#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/heap.hpp"
#include "preload/memory/pins.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

using Kind = Region::Kind;

constexpr int kPrivateZeros = MAP_PRIVATE | MAP_ANONYMOUS;

// Beyond the end of its file a mapping raises SIGBUS, which the copy must not meet.
bool lies_within_file(int descriptor, off_t offset, std::size_t size) {
  const std::optional<sys::FileStatus> file = sys::file_status(descriptor);
  return file && S_ISREG(file->st_mode) && offset >= 0 &&
         offset + size <= round_up(file->st_size, sys::page_size());
}

// The engine's pages that the range touches.
Range pages_under(Range range) {
  const std::size_t page = engine().page_size();
  return Range::between(round_down(range.start, page), round_up(range.end(), page));
}

// A reservation has a spare page at each end, so that the vector code which reads past a
// neighbouring block never meets a hole.
Range without_margins(Range reservation) {
  const std::size_t page = engine().page_size();
  return Range::between(reservation.start + page, reservation.end() - page);
}

Status map_anonymous(Range range, int protection) {
  return status_of(sys::map_zeros_over(range, protection), Failure::kMapping);
}

// Wires whole pages that hold nothing, without frames. The engine then leaves them to the kernel.
void wire_empty_pages(Range pages) {
  if (pages.empty()) return;
  const EngineCall residency;
  require(residency->discard(pages));
  require(residency->adopt_mapping(pages, [&] { return map_anonymous(pages, PROT_NONE); }));
  require(residency->wire(pages));
  require(map_anonymous(pages, PROT_NONE));
}

// A correct program never touches a hole, so only a small part of the budget is spent on making
// such a touch crash.
bool may_wire_for_hole() {
  const auto limit = static_cast<std::size_t>(engine().ledger.budget() / 8);
  if (EngineCall()->stats().pinned_bytes < limit) return true;
  static std::atomic<bool> said;
  say_once(said, "file mappings have many holes: a touch at the edge of one may not be a crash.");
  return false;
}

// Writes only where the bytes differ, so that the rest stays the file's.
void copy_changes(Range from, Address to) {
  const std::size_t step = sys::page_size();
  for (Address at = from.start; at < from.end();) {
    const Range part = from.overlap(pages_under({at, 1}));
    if (!engine().residency.is_wired(part) && EngineCall()->shows_file(at)) at = part.end();
    for (; at < part.end(); at += step) {
      std::byte* const copy = bytes_at(to + (at - from.start));
      if (std::memcmp(copy, bytes_at(at), step) == 0) continue;
      std::memcpy(copy, bytes_at(at), step);
      note_unmanaged(step);
    }
  }
}

bool is_plain_zeros(const MapRequest& request) {
  constexpr int kHarmless =
      MAP_NORESERVE | MAP_POPULATE | MAP_NONBLOCK | MAP_FIXED | MAP_FIXED_NOREPLACE;
  return request.protection == sys::kReadWrite && (request.flags & ~kHarmless) == kPrivateZeros &&
         request.offset == 0;
}

long refuse_unreserved() {
  static std::atomic<bool> said;
  say_once(said, "refused a fixed mapping that runs from a file mapping into other paged memory.");
  return -ENOMEM;
}

void* as_libc_result(long result) {
  return result < 0 ? fail<void*>(static_cast<int>(-result)) : bytes_at(result);
}

}  // namespace

// Signals are blocked because a handler may change mappings too. Faults are not, since a move reads
// paged memory.
class Regions::Lock {
 public:
  explicit Lock(Regions& regions) : locked_(regions.lock_) {
    sys::unblock_signals(kReservedSignals);
  }

 private:
  SignalsBlocked blocked_;
  Locked locked_;
};

void* Regions::map_file(std::size_t size, int descriptor, off_t offset) {
  const std::size_t page = engine().page_size();
  if (size < page || size > arena().size) return nullptr;
  size = round_up(size, sys::page_size());
  if (!lies_within_file(descriptor, offset, size)) return nullptr;
  const long original = sys::map({0, size}, PROT_READ, MAP_PRIVATE, descriptor, offset);
  if (original < 0) return nullptr;
  if (size > 2 * page) budget_monitor().start();

  const Lock locked(*this);
  std::optional<Range> reservation;
  do {
    reservation = heap().reserve(round_up(size, page) + 2 * page);
  } while (!reservation && free_oldest_unmapped());
  if (!reservation) {
    sys::unmap(bytes_at(original), size);
    return nullptr;
  }
  const Range range{without_margins(*reservation).start, size};
  set({.range = *reservation, .reservation = *reservation});
  occupy_holes(range);
  set({range, *reservation, Kind::kFile, Region::Protection::kReadWrite, original - range.start});
  require(EngineCall()->discard(pages_under(range)));
  const Status mapped = EngineCall()->adopt_mapping(range, [&] {
    return status_of(sys::map(range, PROT_READ, MAP_PRIVATE | MAP_FIXED, descriptor, offset),
                     Failure::kMapping);
  });
  if (mapped.ok()) return bytes_at(range.start);
  punch_hole(range);
  return nullptr;
}

Region Regions::first_in(Range range) {
  const Lock locked(*this);
  const std::optional<Region> reserved = table_.first_in(range);
  if (reserved && reserved->range.start == range.start) return *reserved;
  const Address end = reserved ? reserved->range.start : range.end();
  return {.range = Range::between(range.start, end), .reservation = {}, .kind = Kind::kHeap};
}

bool Regions::overlaps_reservation(Range range) {
  const Lock locked(*this);
  return table_.first_in(range).has_value();
}

void Regions::unmap(Range range) {
  const Lock locked(*this);
  punch_hole(range);
}

void* Regions::map_fixed(Range range, const MapRequest& request) {
  const Lock locked(*this);
  if ((request.flags & MAP_FIXED_NOREPLACE) != 0 && !is_unmapped(range)) return fail<void*>(EEXIST);
  if (!is_reserved(range)) return as_libc_result(refuse_unreserved());
  if (is_plain_zeros(request)) {
    map_zeros(range);
    return bytes_at(range.start);
  }
  const bool may_be_filled = (request.protection & PROT_WRITE) != 0;
  return as_libc_result(give_to_kernel(range, may_be_filled, "mmap(MAP_FIXED)", [&] {
    return sys::map(range, request.protection, (request.flags & ~MAP_FIXED_NOREPLACE) | MAP_FIXED,
                    request.descriptor, request.offset);
  }));
}

void* Regions::move(Range from, std::size_t new_size, int flags, Address target) {
  const Lock locked(*this);
  if (const long refusal = check_movable(from, flags)) return as_libc_result(refusal);
  Range to{target, new_size};
  long moved = 0;
  if ((flags & MREMAP_FIXED) == 0) {
    // Left to choose, the kernel could grow the mapping in place, over addresses of ours.
    const long place = sys::map({0, new_size}, PROT_NONE, kPrivateZeros);
    if (place < 0) return as_libc_result(place);
    to.start = place;
    moved = move_to(from, to, flags | MREMAP_FIXED);
    if (moved < 0) sys::unmap(bytes_at(place), new_size);
  } else if (!table_.first_in(to)) {
    moved = move_to(from, to, flags);
  } else if (!is_reserved(to)) {
    moved = refuse_unreserved();
  } else {
    moved =
        give_to_kernel(to, true, "mremap(MREMAP_FIXED)", [&] { return move_to(from, to, flags); });
  }
  if (moved >= 0) punch_hole(from);
  return as_libc_result(moved);
}

void Regions::set_protection(Range range, Region::Protection protection) {
  const Lock locked(*this);
  table_.for_each_in(range, [&](Region part) {
    if (part.kind != Kind::kFile && part.kind != Kind::kAnonymous) return;
    part.protection = protection;
    set(part);
  });
}

bool Regions::is_reserved(Range range) const {
  std::size_t bytes = 0;
  table_.for_each_in(range, [&](const Region& part) { bytes += part.range.size; });
  return bytes == range.size;
}

bool Regions::is_unmapped(Range range) const {
  std::size_t bytes = 0;
  table_.for_each_in(range, [&](const Region& part) {
    if (part.is_hole()) bytes += part.range.size;
  });
  return bytes == range.size;
}

void Regions::set(const Region& region) {
  if (!table_.set(region)) stop({Failure::kMapping, ENOMEM});
}

// Changes the records, and unmaps the originals of any file. The range's own pages stay as they
// are.
void Regions::replace(Range range, Kind kind) {
  table_.for_each_in(range, [&](const Region& part) {
    if (part.kind == Kind::kFile) sys::unmap(bytes_at(part.original().start), part.range.size);
    set({.range = part.range, .reservation = part.reservation, .kind = kind});
  });
}

// Tells the engine that these addresses are in use again. The caller records what they hold.
void Regions::occupy_holes(Range range) {
  table_.for_each_in(range, [&](const Region& part) {
    if (!part.is_hole()) return;
    if (is_unmapped(part.reservation)) {
      const std::span kept(unmapped_.data(), unmapped_count_);
      const auto found = std::ranges::find(kept, part.reservation.start, &Range::start);
      if (found != kept.end()) forget_unmapped(found - kept.begin());
      heap().trace_mapped(without_margins(part.reservation));
    }
    heap().add_mapped(part.range, part.reservation);
  });
}

void Regions::map_zeros(Range range) {
  const std::size_t page = engine().page_size();
  occupy_holes(range);
  replace(range, Kind::kAnonymous);
  const EngineCall residency;
  for (Address start = round_down(range.start, page); start < range.end(); start += page) {
    const Range part = range.overlap({start, page});
    if (part.size == page && residency->is_wired(part)) require(residency->discard(part));
    require(residency->is_wired(part) ? map_anonymous(part, sys::kReadWrite)
                                      : residency->zero(part));
  }
  protect_holes(range);
}

// `call()` has the kernel put a mapping there, and returns its start or a negative errno. One that
// may be filled gets frames first, so that the budget has room for it.
template <class Call>
long Regions::give_to_kernel(Range range, bool may_be_filled, const char* name, const Call& call) {
  occupy_holes(range);
  table_.for_each_in(range, [&](const Region& part) {
    if (!part.is_hole()) return;
    const Range pages = part.range.inner(engine().page_size());
    if (!may_be_filled) {
      wire_empty_pages(pages);
    } else if (!pages.empty()) {
      require(EngineCall()->discard(pages));
    }
  });
  const long result = wire(bytes_at(range.start), range.size, name) ? call() : -ENOMEM;
  if (result >= 0) {
    replace(range, Kind::kForeign);
    protect_holes(range);
    return result;
  }
  table_.for_each_in(range, [&](const Region& part) {
    if (!part.is_hole()) return;
    replace(part.range, Kind::kForeign);  // so that it is unmapped like any other
    punch_hole(part.range);
  });
  return result;
}

// Returns 0 if the range may move, or else a negative errno.
long Regions::check_movable(Range from, int flags) const {
  if (!is_managed(bytes_at(from.start))) return 0;
  const std::optional<Region> source = table_.at(from.start);
  if (source && (source->is_hole() || from.end() > source->range.end())) return -EFAULT;
  if (source && !from.empty() && (flags & ~(MREMAP_MAYMOVE | MREMAP_FIXED)) == 0) {
    if (source->kind == Kind::kForeign) return 0;
    // A page at its edge may be wired for a neighbour. Any other wired page may be in use by a
    // device.
    const Range own = from.overlap(source->range.inner(engine().page_size()));
    if (source->is_read_write() && (own.empty() || !engine().residency.is_wired(own))) return 0;
  }
  static std::atomic<bool> said;
  say_once(said,
           "refused mremap(): of paged memory, only a mapping that was never locked or protected "
           "can grow or move.");
  return -ENOMEM;
}

long Regions::move_to(Range from, Range to, int flags) {
  const std::optional<Region> source = table_.first_in(from);
  if (!source || source->kind == Kind::kForeign) {
    return sys::remap(from, to, flags);
  }
  long moved = 0;
  if (source->kind == Kind::kAnonymous) {
    moved = sys::map(to, sys::kReadWrite, kPrivateZeros | MAP_FIXED);
  } else {
    const Range original{source->original().start, from.size};
    moved = sys::protect(original, sys::kReadWrite);
    if (moved == 0) moved = sys::remap(original, to, flags);
  }
  if (moved < 0) return moved;
  // The original has moved, so the record must no longer name it.
  set({.range = from, .reservation = source->reservation, .kind = Kind::kAnonymous});
  copy_changes({from.start, std::min(from.size, to.size)}, to.start);
  return moved;
}

void Regions::punch_hole(Range range) {
  while (const std::optional<Region> first = table_.first_in(range)) {
    const Range reservation = first->reservation;
    const Range gone = range.overlap(reservation);
    range = Range::between(gone.end(), range.end());
    if (is_unmapped(gone)) continue;
    table_.for_each_in(gone, [](const Region& part) {
      if (!part.is_hole()) heap().remove_mapped(part.range, part.reservation);
    });
    replace(gone, Kind::kHole);
    protect_holes(gone);
    if (is_unmapped(reservation)) keep_unmapped(reservation);
  }
}

// Empties the holes in and around the range, and makes a touch of them a crash. The engine does
// that for a free page, unless a live one lies next to it. Any other must be wired and protected.
void Regions::protect_holes(Range changed) {
  const std::size_t page = engine().page_size();
  const Range pages = pages_under(changed);
  table_.for_each_in({pages.start - page, pages.size + 2 * page}, [&](const Region& part) {
    const std::optional<Region> hole = table_.at(part.range.start);
    if (!hole || !hole->is_hole()) return;
    const Range free_pages = hole->range.inner(page);
    if (const Range emptied = free_pages.overlap(part.range); !emptied.empty()) {
      require(EngineCall()->discard(emptied));
      for (const Range edge :
           {Range{free_pages.start, page}, Range{free_pages.end() - page, page}}) {
        const bool borders_a_mapping = !is_unmapped({edge.start - page, 3 * page});
        if (emptied.contains(edge.start) && borders_a_mapping &&
            without_margins(hole->reservation).contains(edge.start) && may_wire_for_hole()) {
          wire_empty_pages(edge);
        }
      }
    }
    for (const Address end : {hole->range.start, hole->range.end() - 1}) {
      const Range shared = hole->range.overlap(pages_under({end, 1}));
      if (shared.size == page || !pages.contains(end)) continue;
      if (engine().residency.is_wired(shared) ||
          (may_wire_for_hole() && wire(bytes_at(shared.start), shared.size, "munmap()"))) {
        require(map_anonymous(shared, PROT_NONE));
      }
    }
  });
}

// A program may unmap a range in order to put a mapping of its own there, and allocate in between.
// So the latest reservations that are wholly unmapped are kept from malloc.
void Regions::keep_unmapped(Range reservation) {
  heap().trace_unmapped(without_margins(reservation));
  if (unmapped_count_ == unmapped_.size()) free_oldest_unmapped();
  unmapped_[unmapped_count_++] = reservation;
  unmapped_bytes_ += reservation.size;
  while (unmapped_bytes_ > arena().size / 16) free_oldest_unmapped();
}

bool Regions::free_oldest_unmapped() {
  if (unmapped_count_ == 0) return false;
  const Range reservation = unmapped_[0];
  forget_unmapped(0);
  if (!table_.erase(reservation)) stop({Failure::kMapping, ENOMEM});
  heap().unreserve(reservation);
  return true;
}

void Regions::forget_unmapped(std::size_t index) {
  unmapped_bytes_ -= unmapped_[index].size;
  std::shift_left(unmapped_.begin() + index, unmapped_.begin() + unmapped_count_--, 1);
}

}  // namespace ebbtide::preload
