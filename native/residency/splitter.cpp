#include "residency/splitter.hpp"

#include <cstring>

namespace ebbtide {

void Splitter::split_if_due(Page& page) {
  assert(page.state() == State::kParked);
  constexpr int kMaxRefusals = 16;  // each has cost a page's worth of work
  if (config_.max_split_pages == 0 || refusals_ >= kMaxRefusals || pages_.is_forking() ||
      page.is_pinned())
    return;
  DiskTier& disk = storage_.disk();
  const bool scattered = is_scattered(page);
  if (!scattered) {
    if (!page.is_dirty() || disk.codecs() == nullptr) return;
    if (untried_evictions_ != 0) {
      --untried_evictions_;
      return;
    }
  }
  if (!subpages_.start() || !batches_.open() || !room_.may_split_another() ||
      !backend_.may_split(pages_.address(page)) || (!scattered && !may_store_page())) {
    return;
  }
  // Subpages are read from their places in a raw copy, so a compressed one is replaced.
  if (page.backing.encoding != Encoding::kRaw && disk.is_private(page.backing)) {
    storage_.mark_dirty_and_release(page);
  }
  Backing slot = page.backing;
  if (page.is_dirty() ? !disk.reserve(slot)
                      : slot.kind != Backing::Kind::kDisk || slot.encoding != Encoding::kRaw) {
    return;
  }
  const Split split = subpages_.table().claim(pages_.index(page));
  if (!fill_entry(page, split, slot, scattered) || !open_page(page)) {
    subpages_.release_entry(split);
    if (page.is_dirty()) disk.release(slot);
    return;
  }
  SplitPage& entry = subpages_.table().entry(split);
  entry.is_used_whole = !scattered;
  page.history.is_read_through = false;
  entry.used_at = policy_.replacement.clock();
  page.backing = slot;
  pages_.record_backing_generation(page);
  room_.take_or_leave(pages_.take_frame(page));
  pages_.mark_split(page, split);
}

bool Splitter::open_page(const Page& page) {
  const Status status = backend_.open_for_subpages(pages_.address(page), subpages_.method());
  refusals_ = status.ok() ? 0 : refusals_ + 1;
  return status.ok();
}

bool Splitter::is_scattered(const Page& page) {
  constexpr std::size_t kOneIn = 3;
  return (config_.splits_regardless && ++evictions_ % kOneIn == 0) || page.history.should_split;
}

bool Splitter::may_store_page() const {
  return room_.may_store() &&
         room_.store_bytes_left() >= static_cast<std::int64_t>(pages_.page_size() / 2);
}

PackingGoal Splitter::goal_for(bool is_scattered) const {
  DiskTier& disk = storage_.disk();
  // A whole page goes to the disk and back, but the processors are free meanwhile. So only one of
  // its two transfers is set against the codec.
  const double whole = static_cast<double>(subpages_.size()) * disk.speed().nanoseconds_per_byte() /
                       disk.contention().factor();
  return {.disk_time = is_scattered ? disk.speed().time_for(subpages_.size()) : whole,
          .largest_entry = is_scattered ? subpages_.store().largest_entry() : subpages_.size() / 2,
          .is_memory_scarce = room_.store_use().is_scarce(),
          .is_forced = disk.compression() == Compression::kAlways};
}

// False if the page had better be saved whole, or a write has failed.
bool Splitter::fill_entry(Page& page, Split split, const Backing& slot, bool is_scattered) {
  const Pages::Busy busy(pages_, page);
  SubpageBatch& batch = batches_.wait_for_large();
  SubpageTransfer transfer(batches_, batch, pages_, subpages_, false);
  SubpageTable& table = subpages_.table();
  std::byte* const view = backend_.host_view(page.frame());
  const Packing packing = may_store_page()
                              ? choose_packing(batch, view, goal_for(is_scattered), is_scattered)
                              : Packing{};
  if (!is_scattered) {
    constexpr std::size_t kMaxUntried = 15;
    failed_trials_ = packing.encoding == Encoding::kRaw ? failed_trials_ + 1 : 0;
    untried_evictions_ = std::min(failed_trials_ / 4, kMaxUntried);
    if (failed_trials_ != 0) return false;
  }
  table.entry(split).packing = packing;
  for (SubpageId id = table.first_id(split); id != table.first_id(split + 1); transfer.clear()) {
    batch.place_plain_bytes(view + table.index_in_page(id) * subpages_.size());
    while (!batch.is_full() && id != table.first_id(split + 1)) {
      transfer.add(id++, slot).is_dirty = page.is_dirty();
    }
    const Packing allowed = subpages_.store().has_room() ? packing : Packing{};
    {
      const Unlocked unlocked(pages_.lock());
      if (!storage_.disk().file().allocate(slot.place).ok() || !save_part(batch, allowed).ok())
        return false;
    }
    for (const SubpageBatch::Item& item : batch.items()) subpages_.rehome(item, batch.packed(item));
    batch.count_unmoved(true);
  }
  if (!is_scattered) subpages_.advance_clock(table.per_page());
  return true;
}

Packing Splitter::choose_packing(SubpageBatch& batch, const std::byte* view, PackingGoal goal,
                                 bool is_scattered) {
  constexpr std::size_t kSamples = 4;
  const std::size_t size = subpages_.size(), page_size = pages_.page_size();
  const Unlocked unlocked(pages_.lock());
  // The disk tier keeps such a page for nothing.
  if (!is_scattered && repeated_word({view, page_size})) return {};
  for (std::size_t part = 0; part < kSamples; ++part) {
    const std::size_t middle = (2 * part + 1) * page_size / (2 * kSamples);
    std::memcpy(batch.plain(batch.add()), view + round_down(middle, size), size);
  }
  const Packing packing = packings_.choose(*storage_.disk().codecs(), batch, batch.items(), goal);
  batch.clear();
  return packing;
}

// If much of the part must be written, all of it is, in one transfer.
Status Splitter::save_part(SubpageBatch& batch, Packing packing) {
  storage_.disk().contention().time([&] {
    for (SubpageBatch::Item& item : batch.items()) batch.choose_home(item, packing);
  });
  const auto in_slot = std::ranges::count(batch.items(), Home::kSlot, &SubpageBatch::Item::home);
  return batch.write(4 * static_cast<std::size_t>(in_slot) > batch.items().size());
}

}  // namespace ebbtide
