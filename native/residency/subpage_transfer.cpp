#include "residency/subpage_transfer.hpp"

#include <cstring>

namespace ebbtide {

bool BatchPool::open() {
  constexpr std::size_t kLargeBytes = 512 * kKiB, kSmallBytes = 32 * kKiB;
  static_assert(kLarge * kLargeBytes <= CompressedStore::kMaxBytesOnTheWay);
  for (std::size_t index = 0; index < kAll && batches_.back().capacity() == 0; ++index) {
    const std::size_t capacity =
        std::clamp<std::size_t>((index < kLarge ? kLargeBytes : kSmallBytes) / subpages_.size(), 1,
                                SubpageBatch::kMaxItems);
    if (!batches_[index].open(disk_, subpages_.size(), capacity)) return false;
  }
  return true;
}

void BatchPool::forget_transfers() {
  for (SubpageBatch& batch : batches_) batch.forget_transfers();
}

SubpageBatch* BatchPool::take(std::size_t wanted) {
  SubpageBatch* batch = take_among(wanted <= batches_.back().capacity() ? kLarge : 0, kAll);
  return batch != nullptr ? batch : take_among(0, kLarge);
}

SubpageBatch* BatchPool::take_for_saving() { return take_among(1, kLarge); }

SubpageBatch& BatchPool::wait_for_large() {
  SubpageBatch* batch = nullptr;
  while ((batch = take_among(0, kLarge)) == nullptr) pages_.wait_for_change();
  return *batch;
}

SubpageBatch* BatchPool::take_among(std::size_t first, std::size_t end) {
  for (std::size_t index = first; index < end; ++index) {
    if (!std::exchange(is_taken_[index], true)) return &batches_[index];
  }
  return nullptr;
}

void BatchPool::give_back(SubpageBatch& batch) {
  is_taken_[&batch - batches_.data()] = false;
  pages_.announce_change();
}

SubpageBatch::Item& SubpageTransfer::add(SubpageId id, const Backing& slot) {
  Subpage& subpage = subpages_.table()[id];
  assert(!subpage.is_in_transit);
  subpage.is_in_transit = true;
  if (shares_pages_) pages_.begin_sharing(subpages_.page_of(id));
  SubpageBatch::Item& item = batch_.add();
  item.id = id;
  item.checksum = subpage.checksum;
  item.position = static_cast<std::int64_t>(slot.place * pages_.page_size() +
                                            subpages_.table().index_in_page(id) * subpages_.size());
  item.home = subpage.home;
  item.is_dirty = subpage.is_dirty;
  if (subpage.home == Home::kWord) {
    item.word = std::bit_cast<std::uint64_t>(subpage.place);
  } else if (subpage.home == Home::kStore) {
    const CompressedStore::Entry entry = subpages_.store().at(subpage.place[0]);
    item.encoding = entry.encoding;
    item.packed_size = static_cast<std::uint16_t>(entry.bytes.size());
    std::memcpy(batch_.packed(item), entry.bytes.data(), entry.bytes.size());
  }
  return item;
}

void SubpageTransfer::clear() {
  for (const SubpageBatch::Item& item : batch_.items()) {
    Page& page = subpages_.page_of(item.id);
    subpages_.table()[item.id].is_in_transit = false;
    pages_.mark_subpages_changed(page);
    if (shares_pages_) pages_.end_sharing(page);
  }
  batch_.clear();
}

Status SubpageTransfer::copy_resident() {
  const auto access_of = [&](const SubpageBatch::Item& item) {
    return item.home != Home::kMemory ? Access::kNone
           : item.is_dirty            ? Access::kWrite
                                      : Access::kRead;
  };
  return batch_.for_each_run(access_of, [&](std::span<SubpageBatch::Item> run) {
    const Access access = access_of(run[0]);
    return access != Access::kNone
               ? subpages_.method().seal_and_copy(range_of(run), access, batch_.plain(run[0]))
               : Status{};
  });
}

Status SubpageTransfer::remove_all(std::size_t& removed) {
  std::array<Range, SubpageBatch::kMaxItems> runs;
  std::size_t count = 0;
  EBBTIDE_TRY(batch_.for_each_run([](const SubpageBatch::Item&) { return true; },
                                  [&](std::span<SubpageBatch::Item> run) {
                                    runs[count++] = range_of(run);
                                    return Status{};
                                  }));
  const std::size_t together = subpages_.method().remove_together({runs.data(), count});
  for (std::size_t index = 0; index < count; ++index) {
    if (index >= together) EBBTIDE_TRY(subpages_.method().remove(runs[index]));
    removed += runs[index].size / subpages_.size();
  }
  return {};
}

}  // namespace ebbtide
