#include "residency/subpage_loader.hpp"

namespace ebbtide {

using Item = SubpageBatch::Item;

bool SubpageLoader::is_wanted_whole(const Page& page) {
  bool& is_used_whole = subpages_.table().entry(page.split_index).is_used_whole;
  is_used_whole = is_used_whole && !page.history.should_split;
  return is_used_whole;
}

SubpageLoader::Run SubpageLoader::choose_run(Page& page, Address address, const Stride& stride,
                                             std::size_t max_count) {
  SubpageTable& table = subpages_.table();
  const SubpageId id = subpages_.id_at(page, address);
  const std::size_t size = subpages_.size(), capacity = room_.capacity();
  const std::size_t longest = longest_run();
  const bool is_on_disk = table[id].home == Home::kSlot;
  Run run{.first = id};

  // A run enters a subpage at one of its ends.
  const std::size_t offset = address % size;
  const int step = offset < size / 8 ? 1 : offset >= size - size / 8 ? -1 : 0;
  if (const Subpage* earlier = step != 0 ? neighbour(page, id, -step) : nullptr) {
    const std::size_t age = subpages_.age(*earlier);
    const bool is_quick = age <= 4 * earlier->run + 4U;  // at most a few others go on beside it
    // Without the disk's latency to save, a wrong guess costs more than a right one gains.
    const std::size_t growth = is_on_disk ? RunLength::growth(age, capacity) : is_quick ? 2 : 0;
    if (growth != 0) {
      const DiskSpeed& disk = storage_.disk().speed();
      const std::size_t wanted = growth * earlier->run;
      const bool is_long = earlier->run >= longest ||
                           (is_on_disk && disk.latency() != 0 &&
                            4 * disk.time_for(wanted * size) >= disk.time_for(pages_.page_size()) &&
                            earlier->run > 4);
      run.is_page_better = is_quick && is_long;
      run.continues_earlier = true;
      run.length = std::min(wanted, longest);
      run.longer_would_have_served = growth > 1;
      extend(run, step, std::min(run.length, max_count), is_on_disk);
      return run;
    }
  }
  run.is_page_better = step != 0 && continues_whole_page(page, id, -step);
  // Runs as long as a stride would adjoin, and so would seem to be worth their length for ever.
  if (!is_on_disk || (stride.is_certain() && stride.length() > 2 * size)) return run;
  run.length = policy_.run_length.first(std::bit_floor(longest));
  const std::size_t before = table.index_in_page(id) % run.length;
  for (const auto& [end, side] : {std::pair(id - before, -1), {id - before + run.length - 1, 1}}) {
    const Subpage* near = neighbour(page, end, side);
    if (near != nullptr && subpages_.age(*near) <= capacity / 64)
      run.longer_would_have_served = true;
  }
  extend(run, 1, std::min(run.length - before, max_count), true);
  extend(run, -1, std::min(run.count + before, max_count), true);
  return run;
}

// Null unless it is resident. It may lie in the next page.
const Subpage* SubpageLoader::neighbour(const Page& page, SubpageId id, int step) {
  const Address address =
      subpages_.range_of(id).start + step * static_cast<std::int64_t>(subpages_.size());
  if (!backend_.space().contains(address)) return nullptr;
  const Page& owner = pages_.range(page).contains(address) ? page : pages_.at(address);
  if (owner.state() != State::kSplit) return nullptr;
  const Subpage& subpage = subpages_.table()[subpages_.id_at(owner, address)];
  return subpage.is_resident() ? &subpage : nullptr;
}

bool SubpageLoader::continues_whole_page(const Page& page, SubpageId id, int step) {
  const SubpageTable& table = subpages_.table();
  const PageIndex earlier = pages_.index(page) + step;
  return table.index_in_page(id) == (step < 0 ? 0 : table.per_page() - 1) &&
         policy_.sparse_access.was_last_read_whole() &&
         policy_.replacement.was_just_touched(earlier) && pages_[earlier].has_frame() &&
         pages_[earlier].history.is_read_through;
}

// How many subpages the disk can transfer in the time that it takes to begin.
std::size_t SubpageLoader::latency_in_subpages() const {
  const DiskSpeed& disk = storage_.disk().speed();
  const double each = disk.nanoseconds_per_byte() * static_cast<double>(subpages_.size());
  return each == 0 ? 1 : static_cast<std::size_t>(std::clamp(disk.latency() / each, 1.0, 1e3));
}

std::size_t SubpageLoader::longest_run() const {
  return std::max<std::size_t>(
      std::min({4 * std::max<std::size_t>(latency_in_subpages(), 4), batches_.large_capacity(),
                subpages_.table().per_page() / 4, room_.capacity() / 16}),
      1);
}

// Lengthens the run on one side, to at most `count` and within its page.
void SubpageLoader::extend(Run& run, int step, std::size_t count, bool may_read_disk) {
  SubpageTable& table = subpages_.table();
  while (run.count < count) {
    const SubpageId boundary = step < 0 ? run.first : run.first + run.count;
    if (table.index_in_page(boundary) == 0) return;
    const Subpage& next = table[step < 0 ? boundary - 1 : boundary];
    if (next.is_resident() || next.is_in_transit || (next.home == Home::kSlot && !may_read_disk)) {
      return;
    }
    if (step < 0) --run.first;
    ++run.count;
  }
}

// Transfers that are under way together take about a quarter of the latency each.
bool SubpageLoader::is_too_fine(const Stride& stride, const Run& run) const {
  const std::size_t steps = stride.length() / subpages_.size();
  return stride.is_certain() && steps > run.length &&
         steps <= std::min(latency_in_subpages() / 4, subpages_.table().per_page() / 16);
}

// A scan that joins page after page has a stride too, but enters each page at its edge.
bool SubpageLoader::is_wide_step(const Stride& stride, Address address) const {
  const std::size_t page = pages_.page_size(), edge = page / 256;
  return stride.length() > page / 16 && stride.leads_to(address) &&
         (address + edge) % page >= 2 * edge;
}

Status SubpageLoader::load(Address address, Access access, Run run, const Stride& stride,
                           bool& progress) {
  Page& page = pages_.at(address);
  const SubpageId id = subpages_.id_at(page, address);
  const bool reads_ahead = stride.depth() != 0 && stride.length() > run.length * subpages_.size();
  SubpageBatch* batch = batches_.take(run.count * (reads_ahead ? stride.depth() + 1 : 1));
  progress = batch != nullptr;
  if (!progress) return {};
  SubpageTransfer transfer(batches_, *batch, pages_, subpages_, true);
  if (run.count > batch->capacity()) run = choose_run(page, address, stride, batch->capacity());
  record_miss(id, run);
  add_run(transfer, run, id, access);
  if (reads_ahead) add_along_stride(transfer, *batch, stride, access);

  const std::span<Item> items = batch->items();
  std::size_t installed = 0;
  const Status status = install(transfer, *batch, installed);
  if (status.ok()) batch->count_unmoved(false);
  subpages_.count_loads(-static_cast<std::int64_t>(items.size()));
  subpages_.advance_clock(installed);
  for (Item& item : items.first(installed)) {
    item.home = Home::kMemory;
    subpages_.rehome(item);
  }
  return status;
}

// The subpages around a write are taken to be written too, if the write continues a run.
void SubpageLoader::add_run(SubpageTransfer& transfer, Run run, SubpageId missed, Access access) {
  SubpageTable& table = subpages_.table();
  const Subpage& wanted = table[missed];
  const bool is_back_soon = wanted.run != 0 && subpages_.age(wanted) < room_.capacity() / 8;
  const int returns = is_back_soon ? std::min(wanted.returns + 1, 3) : 0;
  const bool writes_all = table.entry_of(missed).is_writable ||
                          (access == Access::kWrite && run.longer_would_have_served);
  for (SubpageId id = run.first; id != run.first + run.count; ++id) {
    Item& item = transfer.add(id);
    if (writes_all || (access == Access::kWrite && id == missed)) item.is_dirty = true;
    table[id].run = static_cast<std::uint8_t>(run.length);
    table[id].returns = returns;
    table[id].chances = (1 << returns) - 1;
  }
  subpages_.count_loads(static_cast<std::int64_t>(run.count));
}

void SubpageLoader::add_along_stride(SubpageTransfer& transfer, SubpageBatch& batch,
                                     const Stride& stride, Access access) {
  const std::size_t max_items = std::min(batch.capacity(), room_.capacity() / 16);
  for (int steps = 1; steps <= stride.depth(); ++steps) {
    const Address address = stride.ahead(steps);
    if (!backend_.space().contains(address)) return;
    Page& page = pages_.at(address);
    if (page.state() != State::kSplit || !Pages::can_share(page)) continue;
    subpages_.forget_freed(page);
    const SubpageId id = subpages_.id_at(page, address);
    const Subpage& subpage = subpages_.table()[id];
    if (subpage.is_resident() || subpage.is_in_transit || is_wanted_whole(page)) continue;
    const Run run = choose_run(page, address, stride, batch.capacity());
    if (batch.items().size() + run.count > max_items || run.count > room_.free()) return;
    const bool writes = access == Access::kWrite && storage_.disk().is_private(page.backing) &&
                        !subpages_.traits().opens_whole_page;
    if (writes) pages_.promises().note_write(address);
    subpages_.table().entry_of(id).used_at = policy_.replacement.clock();
    subpages_.count_miss();  // or a walk's first page would seem to take all the misses
    add_run(transfer, run, id, writes ? Access::kWrite : Access::kRead);
  }
}

void SubpageLoader::record_miss(SubpageId id, Run run) {
  SplitPage& entry = subpages_.table().entry_of(id);
  entry.used_at = policy_.replacement.clock();
  entry.was_used = true;
  entry.is_idle = false;
  entry.burst.record_miss(subpages_.count_miss(), entry.used_at);
  policy_.sparse_access.record_subpage_read(
      entry.page,
      {run.count, run.continues_earlier,
       static_cast<double>(entry.resident) / static_cast<double>(subpages_.table().per_page())});
  const Subpage& subpage = subpages_.table()[id];
  const std::size_t bytes = run.count * subpages_.size();
  const double disk_time = storage_.disk().speed().time_for(bytes);
  if (subpage.home == Home::kSlot) {
    policy_.run_length.record_miss(run.longer_would_have_served, longest_run() / 4);
    policy_.store_share.record_disk_read(bytes, disk_time, room_.store_use());
  } else if (subpage.home == Home::kStore) {
    record_hit(subpage, run.count, disk_time);
  }
}

void SubpageLoader::record_hit(const Subpage& subpage, std::size_t count, double disk_time) {
  const CompressedStore& store = subpages_.store();
  const double cost =
      static_cast<double>(count) * packings_.codec_time(store.at(subpage.place[0]).encoding);
  // A subpage that has never been loaded by itself came with a whole page, which had to go anyway.
  const bool would_be_resident = (subpage.run != 0 || count > longest_run()) &&
                                 subpages_.age(subpage) * subpages_.size() < store.bytes();
  policy_.store_share.record_hit(count * subpages_.size(),
                                 would_be_resident ? -cost : disk_time - cost, room_.store_use());
}

void SubpageLoader::record_page_read() {
  if (subpages_.table().splits_ever() == 0) return;
  const std::size_t bytes = pages_.page_size();
  policy_.store_share.record_disk_read(bytes, storage_.disk().speed().time_for(bytes),
                                       room_.store_use());
}

// `installed` counts the items, from the first, that are in memory now.
Status SubpageLoader::install(SubpageTransfer& transfer, SubpageBatch& batch,
                              std::size_t& installed) {
  const Unlocked unlocked(pages_.lock());
  EBBTIDE_TRY(batch.load());
  const auto access_of = [&](const Item& item) {
    return subpages_.access_for(item.id, item.is_dirty);
  };
  return batch.for_each_run(access_of, [&](std::span<Item> run) {
    std::size_t bytes = 0;
    const Status status = subpages_.method().install(transfer.range_of(run), batch.plain(run[0]),
                                                     access_of(run[0]), bytes);
    installed += bytes / subpages_.size();
    return status;
  });
}

Status SubpageLoader::join(Page& page, Frame frame) {
  assert(page.is_busy() && page.state() == State::kSplit);
  subpages_.forget_freed(page);
  const std::span<Subpage> all = subpages_.table().subpages_of(page.split_index);
  const auto stored = std::ranges::find(all, Home::kStore, &Subpage::home);
  if (stored != all.end()) {
    const std::size_t count = subpages_.table().entry(page.split_index).stored;
    record_hit(*stored, count, 2 * storage_.disk().speed().time_for(count * subpages_.size()));
  }
  EBBTIDE_TRY(assemble(page, frame));
  bool is_dirty = false;
  std::uint32_t checksum = 0;
  for (const Subpage& subpage : all) {
    is_dirty = is_dirty || subpage.is_dirty;
    checksum += subpage.checksum;
  }
  EBBTIDE_TRY(subpages_.drop(page));
  page.backing.checksum = checksum;
  page.backing.generation = pages_.occupancy_of(page).generation;
  if (is_dirty) storage_.release(page.backing);
  pages_.give_frame(page, frame);
  room_.release_surplus();
  return {};
}

Status SubpageLoader::assemble(Page& page, Frame frame) {
  SubpageBatch& batch = batches_.wait_for_large();
  SubpageTransfer transfer(batches_, batch, pages_, subpages_, false);
  const SubpageTable& table = subpages_.table();
  const SubpageId end = table.first_id(page.split_index + 1);
  for (SubpageId id = table.first_id(page.split_index); id != end; transfer.clear()) {
    const std::size_t offset = table.index_in_page(id) * subpages_.size();
    while (id != end && !batch.is_full()) transfer.add(id++);
    const Unlocked unlocked(pages_.lock());
    if (offset == 0) EBBTIDE_TRY(backend_.prepare(frame, false));
    batch.place_plain_bytes(backend_.host_view(frame) + offset);
    EBBTIDE_TRY(batch.load());
    EBBTIDE_TRY(transfer.copy_resident());
    batch.count_unmoved(false);
  }
  return {};
}

}  // namespace ebbtide
