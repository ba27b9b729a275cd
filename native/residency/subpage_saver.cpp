#include "residency/subpage_saver.hpp"

namespace ebbtide {

using Item = SubpageBatch::Item;

Status SubpageSaver::make_room(bool& progress) {
  if (room_.store_bytes_left() < 0) EBBTIDE_TRY(spill(progress));
  if (!progress) EBBTIDE_TRY(evict(progress));
  return progress ? Status{} : spill(progress);
}

bool SubpageSaver::needs_write_behind() const {
  if (subpages_.store().bytes() != 0 && !is_spilling_ && room_.store_bytes_left() < 0) return true;
  return room_.free() + leaving_ < room_.reserve() && !room_.may_take_frame();
}

Status SubpageSaver::shed(bool& progress) {
  progress = room_.release_frame();
  return progress ? Status{} : make_room(progress);
}

Status SubpageSaver::shed_mapping(bool& progress) {
  if (subpages_.traits().takes_mappings) return evict(progress);
  for (Split left = subpages_.table().splits_ever(); left != 0; --left) {
    hand_ = (hand_ + 1) % subpages_.table().splits_ever();
    Page* page = subpages_.page_with(hand_);
    if (page == nullptr || page->is_busy()) continue;
    progress = true;
    return flush(*page);
  }
  return {};
}

Status SubpageSaver::flush_all() {
  for (Split split = 0; split < subpages_.table().splits_ever(); ++split) {
    if (Page* page = subpages_.page_with(split)) EBBTIDE_TRY(flush(*page));
  }
  return {};
}

Status SubpageSaver::evict(bool& progress) {
  SubpageBatch* batch = subpages_.resident() != 0 ? batches_.take_for_saving() : nullptr;
  if (batch == nullptr) return {};
  SubpageTable& table = subpages_.table();
  SubpageTransfer transfer(batches_, *batch, pages_, subpages_, true);
  choose_victims(transfer, *batch);
  const std::span<Item> items = batch->items();
  if (items.empty()) return {};
  progress = true;

  Plans plans;
  const bool may_store = room_.may_store();
  std::size_t run_lengths = 0;
  for (std::size_t index = 0; index < items.size(); ++index) {
    plans[index] = plan_for(items[index], may_store);
    run_lengths += std::max<std::size_t>(table[items[index].id].run, 1);
  }
  // They are likely to come back in runs as long as before, which share the disk's latency.
  const std::size_t run = run_lengths / items.size();
  const PackingGoal goal{
      .disk_time = disk_.speed().time_for(run * subpages_.size()) / static_cast<double>(run),
      .largest_entry = subpages_.store().largest_entry(),
      .is_memory_scarce = room_.store_use().is_scarce(),
      .is_forced = disk_.compression() == Compression::kAlways};

  std::size_t removed = 0;
  leaving_ += items.size();
  const Status status = save_and_remove(transfer, *batch, plans, goal, removed);
  leaving_ -= items.size();
  for (std::size_t index = 0; index < removed; ++index) {
    const Item& item = items[index];
    if (plans[index].is_trial) table.entry_of(item.id).packing = plans[index].packing;
    subpages_.forget_freed(subpages_.page_of(item.id));
    subpages_.rehome(item, batch->packed(item));
  }
  if (status.ok()) batch->count_unmoved(true);
  return status;
}

// A small memory is emptied only a little at a time.
void SubpageSaver::choose_victims(SubpageTransfer& transfer, SubpageBatch& batch) {
  SubpageTable& table = subpages_.table();
  const std::size_t wanted =
      std::clamp<std::size_t>(subpages_.resident() / 32, 1, batch.capacity());
  for (SubpageId next = table.oldest(); next != SubpageTable::kNone;) {
    const SubpageId id = std::exchange(next, table.newer(next));
    Subpage& subpage = table[id];
    if (subpage.is_in_transit || !Pages::can_share(subpages_.page_of(id))) continue;
    if (subpage.chances != 0 && next != SubpageTable::kNone) {
      --subpage.chances;
      table.dequeue(id);
      table.enqueue(id);
    } else {
      transfer.add(id);
      if (batch.items().size() == wanted) return;
    }
  }
}

SubpageSaver::Plan SubpageSaver::plan_for(const Item& item, bool may_store) {
  constexpr std::uint8_t kSavesBetweenTrials = 127;
  if (!may_store) return {.packing = {}, .is_trial = false, .needs_copy = item.is_dirty};
  SplitPage& entry = subpages_.table().entry_of(item.id);
  const bool is_trial = entry.saves_until_trial-- == 0;
  if (is_trial) entry.saves_until_trial = kSavesBetweenTrials;
  return {entry.packing, is_trial,
          item.is_dirty || is_trial || entry.packing.encoding != Encoding::kRaw};
}

// `removed` counts the items, from the first, that have left memory for the homes that they name.
Status SubpageSaver::save_and_remove(SubpageTransfer& transfer, SubpageBatch& batch, Plans& plans,
                                     PackingGoal goal, std::size_t& removed) {
  const Unlocked unlocked(pages_.lock());
  const auto plan_of = [&](const Item& item) -> Plan& {
    return plans[&item - batch.items().data()];
  };
  for (Item& item : batch.items()) {
    if (!plan_of(item).needs_copy) item.home = Home::kSlot;
  }
  EBBTIDE_TRY(transfer.copy_resident());
  for (Item& item : batch.items()) {
    Plan& plan = plan_of(item);
    if (plan.is_trial) plan.packing = packings_.choose(*disk_.codecs(), batch, {&item, 1}, goal);
    if (plan.needs_copy) batch.choose_home(item, plan.packing);
  }
  EBBTIDE_TRY(batch.write(false));
  return transfer.remove_all(removed);
}

Status SubpageSaver::sweep(bool& progress) {
  SubpageTable& table = subpages_.table();
  if (left_to_sweep_ == 0) {
    room_.begin_sweep();
    left_to_sweep_ = table.splits_ever();
  }
  for (; left_to_sweep_ != 0; --left_to_sweep_) {
    const Split split = left_to_sweep_ - 1;
    const Page* page = subpages_.page_with(split);
    SplitPage& entry = table.entry(split);
    if (page != nullptr && std::exchange(entry.is_idle, true) && entry.stored != 0 &&
        Pages::can_share(*page)) {
      const Status status = spill_from(split, progress);
      if (!status.ok()) left_to_sweep_ = 0;
      room_.release_surplus();
      return status;
    }
  }
  return {};
}

Status SubpageSaver::spill(bool& progress) {
  const std::optional<Split> split = is_spilling_ ? std::nullopt : choose_to_spill();
  return split ? spill_from(*split, progress) : Status{};
}

// The store gives up one page's subpages at a time, so that neighbours are written together.
Status SubpageSaver::spill_from(Split split, bool& progress) {
  SubpageBatch* batch = batches_.take_for_saving();
  if (batch == nullptr) return {};
  SubpageTable& table = subpages_.table();
  SubpageTransfer transfer(batches_, *batch, pages_, subpages_, true);
  for (SubpageId id = table.first_id(split); id != table.first_id(split + 1); ++id) {
    if (table[id].home != Home::kStore || table[id].is_in_transit) continue;
    progress = true;
    if (!table[id].is_dirty) {
      subpages_.forget_copy(id);
    } else if (!batch->is_full()) {
      transfer.add(id);
    }
  }
  if (batch->items().empty()) return {};
  is_spilling_ = true;
  const Status status = write_out(transfer, *batch);
  is_spilling_ = false;
  EBBTIDE_TRY(status);
  for (const Item& item : batch->items()) subpages_.rehome(item);
  return {};
}

// Passes over a page that has had a miss since the hand was last there.
std::optional<Split> SubpageSaver::choose_to_spill() {
  if (subpages_.store().bytes() == 0) return std::nullopt;
  SubpageTable& table = subpages_.table();
  for (Split steps = 0; steps <= 2 * table.splits_ever(); ++steps) {
    const Page* page = subpages_.page_with(hand_);
    SplitPage& entry = table.entry(hand_);
    if (page != nullptr && entry.stored != 0 && Pages::can_share(*page) &&
        (steps == 0 || !std::exchange(entry.was_used, false))) {
      return hand_;
    }
    hand_ = (hand_ + 1) % table.splits_ever();
  }
  return std::nullopt;
}

// The items are dirty. Afterwards they are clean, and name the slot as their home.
Status SubpageSaver::write_out(SubpageTransfer& transfer, SubpageBatch& batch) {
  const Unlocked unlocked(pages_.lock());
  EBBTIDE_TRY(batch.load());
  EBBTIDE_TRY(transfer.copy_resident());
  for (Item& item : batch.items()) batch.make_slot_home(item);
  return batch.write(false);
}

Status SubpageSaver::flush(Page& page) {
  const Pages::Busy busy(pages_, page);
  SubpageBatch& batch = batches_.wait_for_large();
  SubpageTransfer transfer(batches_, batch, pages_, subpages_, false);
  SubpageTable& table = subpages_.table();
  const SubpageId end = table.first_id(page.split_index + 1);
  std::uint32_t checksum = 0;
  for (SubpageId id = table.first_id(page.split_index); id != end; transfer.clear()) {
    for (; id != end && !batch.is_full(); ++id) {
      if (table[id].is_dirty) {
        transfer.add(id);
      } else {
        checksum += table[id].checksum;
      }
    }
    EBBTIDE_TRY(write_out(transfer, batch));
    for (const Item& item : batch.items()) checksum += item.checksum;
  }
  EBBTIDE_TRY(subpages_.drop(page));
  page.backing.checksum = checksum;
  // The slot of a page that is free by now holds freed data.
  const PageUse use = pages_.occupancy_of(page);
  page.backing.generation = use.generation - (use.is_free() ? 1 : 0);
  room_.release_surplus();
  return {};
}

}  // namespace ebbtide
