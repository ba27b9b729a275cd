#include "residency/subpages.hpp"

#include "policy/sparse_access.hpp"

namespace ebbtide {

bool Subpages::start() {
  if (method_ != nullptr) return true;
  SubpageBackend* method = config_.max_split_pages != 0 ? backend_.start_subpages() : nullptr;
  if (method == nullptr) return false;
  const SubpageTraits traits = method->traits();
  const std::size_t size = traits.takes_mappings ? config_.mapped_subpage_size : sys::page_size();
  if (4 * size > pages_.page_size() ||
      (traits.takes_mappings && config_.max_mapped_subpages == 0) ||
      !table_.open(pages_.page_size() / size, config_.max_split_pages)) {
    return false;
  }
  // Without the addresses for a store, subpages go to the disk.
  static_cast<void>(
      store_.open(size, config_.max_split_pages / kSplitsPerFrame * pages_.page_size()));
  method_ = method;
  traits_ = traits;
  size_ = size;
  return true;
}

const char* Subpages::check() {
  std::size_t resident = 0, splits = 0;
  for (Split split = 0; split < table_.splits_ever(); ++split) {
    const Page* page = page_with(split);
    if (page == nullptr) continue;
    ++splits;
    if (page->backing.kind != Backing::Kind::kDisk) return "a split page has no slot";
    const bool is_private = disk_.is_private(page->backing);
    std::size_t stored = 0, in_memory = 0;
    for (SubpageId id = table_.first_id(split); id != table_.first_id(split + 1); ++id) {
      const Subpage& subpage = table_[id];
      if (subpage.is_in_transit) return "a subpage is in transit, but its page is not busy";
      if (subpage.is_dirty && (subpage.home == Home::kSlot || !is_private)) {
        return "a dirty subpage could be lost";
      }
      if (subpage.home == Home::kStore && store_.at(subpage.place[0]).owner != id) {
        return "the compressed store has lost a subpage";
      }
      stored += subpage.home == Home::kStore ? 1 : 0;
      in_memory += subpage.is_resident() ? 1 : 0;
    }
    if (stored != table_.entry(split).stored || in_memory != table_.entry(split).resident) {
      return "a page's subpages do not add up";
    }
    resident += in_memory;
  }
  if (splits != table_.splits() || resident != resident_) return "the subpages do not add up";
  for (SubpageId id = table_.oldest(); id != SubpageTable::kNone; id = table_.newer(id)) {
    if (!table_[id].is_resident() || resident-- == 0) return "the order of subpages is broken";
  }
  return resident == 0 ? nullptr : "the order has lost a subpage";
}

Range Subpages::range_of(SubpageId first, std::size_t count) {
  return {pages_.address(page_of(first)) + table_.index_in_page(first) * size_, count * size_};
}

Access Subpages::access_for(SubpageId id, bool is_dirty) {
  const bool may_write = !traits_.opens_whole_page || table_.entry_of(id).is_writable;
  return is_dirty && may_write ? Access::kWrite : Access::kRead;
}

SubpageId Subpages::id_at(const Page& page, Address address) const {
  return table_.first_id(page.split_index) + (address - pages_.address(page)) / size_;
}

Page* Subpages::page_with(Split split) {
  Page& page = pages_[table_.entry(split).page];
  return page.state() == State::kSplit && page.split_index == split ? &page : nullptr;
}

void Subpages::rehome(const SubpageBatch::Item& item, const std::byte* packed) {
  Subpage& subpage = table_[item.id];
  if (subpage.is_resident() || item.home == Home::kMemory) subpage.stamp = clock_;
  leave_home(item.id);
  subpage.home = item.home;
  subpage.checksum = item.checksum;
  subpage.is_dirty = item.is_dirty;
  if (item.home == Home::kMemory) {
    ++resident_;
    ++table_.entry_of(item.id).resident;
    table_.enqueue(item.id);
  } else if (item.home == Home::kWord) {
    subpage.place = std::bit_cast<decltype(subpage.place)>(item.word);
  } else if (item.home == Home::kStore) {
    subpage.stamp = clock_;
    subpage.place[0] = store_.add({item.id, item.encoding, {packed, item.packed_size}});
    ++table_.entry_of(item.id).stored;
  }
}

void Subpages::leave_home(SubpageId id) {
  Subpage& subpage = table_[id];
  if (subpage.home == Home::kMemory) {
    table_.dequeue(id);
    --resident_;
    --table_.entry_of(id).resident;
  } else if (subpage.home == Home::kStore) {
    const std::optional<SubpageId> moved = store_.remove(subpage.place[0]);
    if (moved) table_[*moved].place[0] = subpage.place[0];
    --table_.entry_of(id).stored;
  }
  subpage.home = Home::kSlot;
}

void Subpages::forget_freed(Page& page) {
  const std::uint32_t generation = pages_.occupancy_of(page).generation;
  if (std::exchange(page.backing.generation, generation) == generation) return;
  const Split split = page.split_index;
  // Nothing is known about its new owner.
  table_.entry(split).is_used_whole = true;
  SparseAccess::forget_evidence(page);
  if (!disk_.is_private(page.backing)) return;
  for (SubpageId id = table_.first_id(split); id != table_.first_id(split + 1); ++id) {
    if (!table_[id].is_resident() && !table_[id].is_in_transit) make_zeros(id);
  }
}

void Subpages::make_zeros(SubpageId id) {
  SubpageBatch::Item zeros{};
  zeros.id = id;
  zeros.home = Home::kWord;
  zeros.is_dirty = true;
  rehome(zeros);
}

bool Subpages::zero(Page& page, Range range) {
  assert(!page.is_busy());
  if (!disk_.is_private(page.backing)) return false;
  forget_freed(page);
  pages_.mark_subpages_changed(page);
  if (!method_->remove(range).ok()) return false;
  const SubpageId first = id_at(page, range.start);
  for (SubpageId id = first; id != first + range.size / size_; ++id) make_zeros(id);
  return true;
}

void Subpages::allow_writes(Page& page) {
  assert(traits_.opens_whole_page && !page.is_busy());
  table_.entry(page.split_index).is_writable = true;
  for (Subpage& subpage : table_.subpages_of(page.split_index)) {
    if (subpage.is_resident()) subpage.is_dirty = true;
  }
  pages_.mark_subpages_changed(page);
}

Status Subpages::reopen(SubpageId id, Access access) {
  assert(table_[id].is_resident() && !table_[id].is_in_transit);
  std::size_t count = 1;
  if (access == Access::kWrite && !table_[id].is_dirty) {
    count += count_writes_ahead(id);
    for (SubpageId each = id; each != id + count; ++each) table_[each].is_dirty = true;
    pages_.mark_subpages_changed(page_of(id));
  }
  return method_->reopen(range_of(id, count), access_for(id, table_[id].is_dirty));
}

// Writes that have come through several subpages are taken to go on as far again, to save faults.
std::size_t Subpages::count_writes_ahead(SubpageId id) {
  const std::size_t index = table_.index_in_page(id);
  const std::size_t max_count = std::min(index, table_.per_page() - 1 - index);
  std::size_t count = 0;
  for (; count < max_count; ++count) {
    const Subpage &behind = table_[id - count - 1], &ahead = table_[id + count + 1];
    if (!behind.is_resident() || !behind.is_dirty || !ahead.is_resident() || ahead.is_in_transit) {
      break;
    }
  }
  return count;
}

Status Subpages::seal(Page& page) {
  pages_.mark_subpages_changed(page);
  return method_->seal(pages_.range(page));
}

Status Subpages::drop(Page& page) {
  assert(page.state() == State::kSplit);
  EBBTIDE_TRY(pages_.vacate(page));
  method_->close_page(pages_.range(page));
  release_entry(page.split_index);
  return {};
}

void Subpages::release_entry(Split split) {
  for (SubpageId id = table_.first_id(split); id != table_.first_id(split + 1); ++id)
    leave_home(id);
  table_.release(split);
}

}  // namespace ebbtide
