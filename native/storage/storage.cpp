#include "storage/storage.hpp"

#include <algorithm>
#include <cstring>

namespace ebbtide {

Status Storage::open(Range host_cache) {
  return cache_.open(host_cache) ? disk_.open() : Status{Failure::kMapping, ENOMEM};
}

const char* Storage::check() {
  const char* problem = nullptr;
  for (int queue = 1; queue <= static_cast<int>(Queue::kForkShared); ++queue) {
    pages_.for_each_in(static_cast<Queue>(queue), [&](const Page& page) {
      if (!page.is_dirty() && page.backing.kind == Backing::Kind::kNone) {
        problem = "a clean page has no backing";
      }
    });
  }
  return problem;
}

Status Storage::load(Page& page, Frame frame) {
  assert(page.is_busy());
  if (!pages_.has_valid_backing(page)) release(page.backing);
  EBBTIDE_TRY(fill(frame, page.backing));
  if (page.backing.zeroed_parts.any()) release(page.backing);
  pages_.give_frame(page, frame);
  return {};
}

Status Storage::copy_visible_contents(const Page& page, Frame frame) {
  assert(page.is_busy());
  if (!page.is_fork_shared()) return fill(frame, page.backing);
  const auto size = static_cast<std::uint32_t>(pages_.page_size());
  return fill(frame, {Backing::Kind::kCaller, 0, 0, size, pages_.address(page)});
}

Status Storage::fill(Frame frame, Backing source) {
  const Unlocked unlocked(pages_.lock());
  EBBTIDE_TRY(backend_.prepare(frame, source.kind == Backing::Kind::kZeros));
  if (Tier* tier = tier_of(source)) {
    EBBTIDE_TRY(tier->load(frame, source));
    for (std::size_t part = 0; part < source.zeroed_parts.size(); ++part) {
      if (!source.zeroed_parts[part]) continue;
      std::memset(backend_.host_view(frame) + part * part_size(), 0, part_size());
    }
    return {};
  }
  if (!source.is_external()) return {};
  if (source.is_scattered) return reinterpret_cast<ScatteredMemory*>(source.place)->load(frame);
  return backend_.copy_in(frame, 0, bytes_at(source.place), source.bytes);
}

bool Storage::zero_in_slot(Page& page, Range range) {
  const std::size_t offset = range.start - pages_.address(page);
  if (page.backing.kind != Backing::Kind::kDisk || (offset | range.size) % part_size() != 0) {
    return false;
  }
  for (std::size_t at = offset; at != offset + range.size; at += part_size()) {
    page.backing.zeroed_parts[at / part_size()] = true;
  }
  return true;
}

Status Storage::save(Page& page) {
  assert(page.state() == State::kParked && page.is_dirty());
  const Pages::Busy busy(pages_, page);
  Status status;
  for (int attempt = 0; attempt < 2; ++attempt) {
    status = try_to_save(page);
    if (status.ok()) break;
    // The disk may be full. Dead processes may hold slots, and so may pages that are in memory.
    account_.ledger().reap(account_.index());
    if (!drop_a_resident_copy()) break;
  }
  return status;
}

Status Storage::try_to_save(Page& page) {
  Backing backing = page.backing;
  if (backing.kind != Backing::Kind::kCaller && !cache_.reserve(backing) &&
      !disk_.reserve(backing)) {
    return {Failure::kSpillLimit};
  }
  Tier* const tier = tier_of(backing);
  const Frame frame = page.frame();
  const bool is_fork_shared = page.is_fork_shared();
  Status status;
  {
    const Unlocked unlocked(pages_.lock());
    status = tier != nullptr ? tier->save(frame, is_fork_shared, backing)
                             : save_to_caller(frame, backing);
  }
  if (status.ok()) {
    page.backing = backing;
    pages_.mark_clean(page);
  } else if (tier != nullptr) {
    tier->release(backing);
  }
  return status;
}

Status Storage::save_to_caller(Frame frame, const Backing& backing) {
  if (backing.is_scattered) return reinterpret_cast<ScatteredMemory*>(backing.place)->save(frame);
  return backend_.copy_out(frame, 0, bytes_at(backing.place), backing.bytes);
}

bool Storage::drop_a_resident_copy() {
  const auto drop_one_in = [&](Queue queue) {
    for (Page* page = pages_.oldest(queue); page != nullptr; page = pages_.newer(*page)) {
      if (page->backing.kind != Backing::Kind::kCache && !disk_.is_private(page->backing)) continue;
      mark_dirty_and_release(*page);
      return true;
    }
    return false;
  };
  return drop_one_in(Queue::kPinned) || std::ranges::any_of(kEvictableQueues, drop_one_in);
}

void Storage::release(Backing& backing) {
  if (Tier* tier = tier_of(backing)) tier->release(backing);
  backing = {};
}

void Storage::mark_dirty_and_release(Page& page) {
  pages_.mark_dirty(page);
  if (page.backing.kind != Backing::Kind::kCaller) release(page.backing);
}

Tier* Storage::tier_of(const Backing& backing) {
  if (backing.kind == Backing::Kind::kCache) return &cache_;
  return backing.kind == Backing::Kind::kDisk ? &disk_ : nullptr;
}

}  // namespace ebbtide
