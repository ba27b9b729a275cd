#include "preload/engine/masked_backend.hpp"

#include <cstring>

#include "backend/host/mapping.hpp"
#include "preload/engine/failures.hpp"

namespace ebbtide::preload {
namespace {

void require_mapping(long result) { require(status_of(result, Failure::kMapping)); }

// The parts of a frame do not always merge into one mapping again.
void move_memory(Range from, Address to) { require_mapping(sys::move_each(from, to)); }

void free_zeros(Range range) {
  const std::size_t step = sys::page_size();
  for (Address start = range.start; start < range.end(); start += step) {
    Range zeros{start, 0};
    for (; start < range.end() && is_all_zeros({start, step}); start += step) zeros.size += step;
    if (!zeros.empty()) sys::advise(zeros, MADV_DONTNEED);
  }
}

}  // namespace

bool is_all_zeros(Range range) {
  const std::byte* const bytes = bytes_at(range.start);
  return bytes[0] == std::byte{0} && std::memcmp(bytes, bytes + 1, range.size - 1) == 0;
}

// Visits the parts of one page, each with the most that may be allowed there. A part that allows
// nothing is not mapped.
template <class Visit>
void MaskedBackend::for_each_limit(Range part, const Visit& visit) const {
  if (!is_in_zone(part.start)) return visit(part, sys::kReadWrite);
  if (!table_.is_touched(part.start)) return visit(part, PROT_NONE);
  table_.for_each_in(part, [&](Run run) { visit(run.range, protection_of(run.kind)); });
}

// Calls `whole()` if the host can do the work, and else `parts(part, limit)` for each mapped part.
template <class Whole, class Parts>
Status MaskedBackend::change_view(Address page, View before, View after, const Whole& whole,
                                  const Parts& parts) {
  const View& of_frame = after.of == View::Of::kFrame ? after : before;
  const bool has_frame = of_frame.of == View::Of::kFrame;
  const auto is_cut = [&] { return has_frame && host_.is_cut(of_frame.frame); };
  if (!is_in_zone(page) && !is_cut()) return whole();
  const Locked locked(lock_);
  if (is_plain(page) && !is_cut()) {
    EBBTIDE_TRY(whole());
  } else {
    if (has_frame) host_.mark_cut(of_frame.frame);
    for_each_limit({page, page_size()}, [&](Range part, int limit) {
      if (limit != PROT_NONE) parts(part, limit);
    });
  }
  if (is_in_zone(page)) view_at(page) = after;
  return {};
}

bool MaskedBackend::open_zone(Range zone) {
  return views_.grow(zone.size / page_size()) && table_.open(zone, page_size());
}

void MaskedBackend::keep_whole(Range range) {
  const Locked locked(lock_);
  kept_whole_ = range;
}

void MaskedBackend::set(Range range, Mapping kind) {
  const Locked locked(lock_);
  const MappingTable::Change change(table_);
  table_.for_each_in(range, [](Run run) {
    if (run.kind == Mapping::kKernel) require_mapping(sys::map_zeros_over(run.range, PROT_NONE));
  });
  table_.for_each_touched(range, [&](Range in_page) {
    for_each_limit(in_page, [&](Range part, int limit) {
      change_limit(view_at(part.start), part, limit, protection_of(kind));
    });
  });
  record(range, kind);
}

void MaskedBackend::set_touched(Address page, bool is_touched) {
  const Locked locked(lock_);
  const MappingTable::Change change(table_);
  if (!is_touched) show({page, page_size()}, false);
  table_.set_touched(page, is_touched);
  if (is_touched) show({page, page_size()}, true);
}

void MaskedBackend::hand_over(Run run, bool trims) {
  const Locked locked(lock_);
  const MappingTable::Change change(table_);
  const View& view = view_at(run.range.start);
  const Range parked = parked_part(view.frame, run.range);
  const int protection = protection_of(run.kind);
  host_.mark_cut(view.frame);
  sys::advise(protection != PROT_NONE ? run.range : parked, MADV_NOHUGEPAGE);
  if (trims || protection == PROT_NONE) {
    change_limit(view, run.range, protection, PROT_NONE);
    free_zeros(parked);
    require_mapping(sys::protect(parked, protection));
    move_memory(parked, run.range.start);
  }
  require_mapping(sys::map_zeros_over(parked, PROT_READ));
  record(run.range, Mapping::kKernel);
}

Status MaskedBackend::attach(Frame frame, Address page, Access access) {
  const View after{View::Of::kFrame, access, frame};
  return change_view(
      page, {}, after, [&] { return host_.attach(frame, page, access); },
      [&](Range part, int limit) { change_limit(after, part, PROT_NONE, limit); });
}

Status MaskedBackend::park(Frame frame, Address page) {
  const View before{View::Of::kFrame, Access::kRead, frame};
  return change_view(
      page, before, {}, [&] { return host_.park(frame, page); },
      [&](Range part, int limit) { change_limit(before, part, limit, PROT_NONE); });
}

Status MaskedBackend::protect(Frame frame, Address page, Access access) {
  return change_view(
      page, {}, {View::Of::kFrame, access, frame},
      [&] { return host_.protect(frame, page, access); },
      [&](Range part, int limit) {
        require_mapping(sys::protect(part, limit & protection_for(access)));
      });
}

Status MaskedBackend::vacate(Address page) {
  return change_view(
      page, {}, {}, [&] { return host_.vacate(page); },
      [](Range part, int) { require_mapping(sys::map_zeros_over(part, PROT_NONE)); });
}

bool MaskedBackend::lend_zeros(Address page) {
  const View after{View::Of::kZeros};
  const auto whole = [&] { return host_.lend_zeros(page) ? Status{} : Status{Failure::kMapping}; };
  const auto parts = [&](Range part, int limit) { change_limit(after, part, PROT_NONE, limit); };
  return change_view(page, {}, after, whole, parts).ok();
}

// The source is in the zone when the engine copies a frame that a fork has shared.
Status MaskedBackend::copy_in(Frame frame, std::size_t offset, const std::byte* from,
                              std::size_t size) {
  const Range source{address_of(from), size};
  if (!is_in_zone(source.start)) return host_.copy_in(frame, offset, from, size);
  const Locked locked(lock_);
  for_each_limit(source, [&](Range part, int limit) {
    const Range bytes = limit != PROT_NONE ? part : parked_part(view_at(part.start).frame, part);
    std::memcpy(host_view(frame) + offset + (part.start - source.start), bytes_at(bytes.start),
                bytes.size);
  });
  return {};
}

Status MaskedBackend::clear(Range range) {
  if (!is_in_zone(range.start)) return host_.clear(range);
  const Locked locked(lock_);
  for_each_limit(range, [&](Range part, int limit) {
    if (limit == PROT_READ) return require_mapping(sys::advise(part, MADV_DONTNEED));
    if (limit == PROT_NONE) {
      const Frame frame = view_at(part.start).frame;
      part = parked_part(frame, part);
      require_mapping(sys::protect(part, sys::kReadWrite));
    }
    std::memset(bytes_at(part.start), 0, part.size);
  });
  return {};
}

bool MaskedBackend::may_split(Address page) {
  if (!is_in_zone(page)) return true;
  const Locked locked(lock_);
  return kept_whole_.overlap({page, page_size()}).empty() && is_plain(page);
}

bool MaskedBackend::is_plain(Address page) const {
  bool is_plain = true;
  for_each_limit({page, page_size()},
                 [&](Range, int limit) { is_plain = is_plain && limit == sys::kReadWrite; });
  return is_plain;
}

Range MaskedBackend::parked_part(Frame frame, Range part) {
  return {address_of(host_view(frame)) + part.start % page_size(), part.size};
}

// What is parked is always readable.
void MaskedBackend::change_limit(const View& view, Range part, int before, int after) {
  if (view.of == View::Of::kNothing || before == after) return;
  const int protection = after & protection_for(view.access);
  if (view.of == View::Of::kZeros) return require_mapping(sys::map_zeros_over(part, protection));
  host_.mark_cut(view.frame);
  const Range parked = parked_part(view.frame, part);
  if (before == PROT_NONE) {
    require_mapping(sys::protect(parked, protection));
    move_memory(parked, part.start);
  } else if (after == PROT_NONE) {
    move_memory(part, parked.start);
    require_mapping(sys::map_zeros_over(part, PROT_NONE));
    require_mapping(sys::protect(parked, PROT_READ));
  } else {
    require_mapping(sys::protect(part, protection));
  }
}

void MaskedBackend::show(Range range, bool is_shown) {
  table_.for_each_touched(range, [&](Range in_page) {
    for_each_limit(in_page, [&](Range part, int limit) {
      change_limit(view_at(part.start), part, is_shown ? PROT_NONE : limit,
                   is_shown ? limit : PROT_NONE);
    });
  });
}

void MaskedBackend::record(Range range, Mapping kind) {
  if (!table_.set(range, kind)) stop({Failure::kMapping, ENOMEM});
}

}  // namespace ebbtide::preload
