#include "residency/subpages.hpp"

#include "platform/checksum.hpp"

namespace ebbtide {
namespace {

// Limits the split pages. Each keeps a kernel page table in memory.
constexpr std::size_t kSplitsPerFrame = 16;
// About as many subpages as can be read in the time of one whole page.
constexpr int kLongRun = 16;

class SlotReader final : public SubpageBackend::Source {
 public:
  SlotReader(DiskTier& disk, Backing backing, std::size_t offset, std::uint32_t sum)
      : disk_(disk), backing_(backing), offset_(offset), sum_(sum) {}
  Status read_into(std::span<std::byte> bytes) const override {
    return disk_.load_part(backing_, offset_, bytes, sum_);
  }

 private:
  DiskTier& disk_;
  Backing backing_;
  std::size_t offset_;
  std::uint32_t sum_;
};

}  // namespace

bool Subpages::open() {
  if (backend_.subpages() == nullptr || config_.max_subpages == 0) return true;
  max_resident_ = std::min(config_.max_subpages, kMaxSubpages);
  bytes_each_ = config_.subpage_size + backend_.subpages()->overhead_bytes();
  return table_.open(backend_.page_size() / config_.subpage_size);
}

const char* Subpages::check() {
  std::size_t resident = 0;
  for (Split split = 0; split < table_.splits_ever(); ++split) {
    const Page& page = pages_[table_.page(split)];
    if (page.state() != State::kSplit || page.split_index != split) continue;
    if (page.backing.kind != Backing::Kind::kDisk) return "a split page has no slot";
    resident += std::ranges::count_if(table_.of(split), &Subpage::is_resident);
  }
  const bool is_paid = resident == resident_ && resident <= capacity(frames_.subpage_frames());
  return is_paid ? nullptr : "a subpage is not paid for";
}

// A resident subpage keeps its slot too, which a job that fills its disk cannot afford.
bool Subpages::is_worth_splitting(const Page& page) const {
  return max_resident_ != 0 && policy_.sparse_access.should_split(page) && !pages_.is_forking() &&
         !disk_.is_nearly_full() && backend_.may_split(pages_.address(page));
}

void Subpages::split_if_sparse(Page& page) {
  assert(page.state() == State::kParked && !page.is_dirty() && !page.is_pinned());
  if (!is_worth_splitting(page) || !disk_.is_private(page.backing) ||
      page.backing.encoding != Encoding::kRaw)
    return;
  const std::optional<Split> split =
      table_.claim(pages_.index(page), kSplitsPerFrame * frames_.count());
  if (!split) return;
  {
    const Pages::Busy busy(pages_, page);
    const std::byte* view = backend_.host_view(page.frame());
    const Unlocked unlocked(pages_.lock());
    std::size_t offset = 0;
    for (Subpage& subpage : table_.of(*split)) {
      subpage.checksum = checksum(view + offset, config_.subpage_size, offset);
      offset += config_.subpage_size;
    }
  }
  frames_.keep_idle(pages_.take_frame(page));
  pages_.mark_split(page, *split);
}

Status Subpages::join(Page& page) {
  const Pages::Busy busy(pages_, page);
  const std::span<Subpage> subpages = table_.of(page.split_index);
  for (std::uint32_t index = 0; index < subpages.size(); ++index) {
    for (int failures = 0; subpages[index].state == Subpage::State::kDirty;) {
      const Status status = evict(page, index);
      if (!status.ok() && ++failures == kAttempts) return status;
    }
  }
  EBBTIDE_TRY(drop(page));
  page.backing.checksum = 0;
  for (const Subpage& subpage : subpages) page.backing.checksum += subpage.checksum;
  page.backing.generation = pages_.occupancy_of(page).generation;
  return {};
}

Status Subpages::join_all() {
  for (Split split = 0; split < table_.splits_ever(); ++split) {
    Page& page = pages_[table_.page(split)];
    if (page.state() == State::kSplit) EBBTIDE_TRY(join(page));
  }
  return {};
}

Status Subpages::drop(Page& page) {
  assert(page.state() == State::kSplit);
  EBBTIDE_TRY(pages_.vacate(page));
  for (Subpage& subpage : table_.of(page.split_index)) {
    if (subpage.is_resident()) --resident_;
    subpage.state = Subpage::State::kAbsent;
  }
  table_.release(page.split_index);
  page.history.sparse_touches = 0;
  while (has_spare_frame()) frames_.release_subpage_frame();
  return {};
}

Status Subpages::hide(Page& page) {
  pages_.mark_subpages_changed(page);
  return backend_.subpages()->protect(pages_.range(page), Access::kNone);
}

bool Subpages::is_resident(const Page& page, Address address) {
  return table_.of(page.split_index)[index_at(address)].is_resident();
}

bool Subpages::is_dirty(const Page& page, Address address) {
  return table_.of(page.split_index)[index_at(address)].state == Subpage::State::kDirty;
}

Status Subpages::reopen(Page& page, Address address, Access access) {
  const std::uint32_t index = index_at(address);
  const bool was_dirty = is_dirty(page, address);
  EBBTIDE_TRY(
      backend_.subpages()->protect(range_of(page, index), was_dirty ? Access::kWrite : access));
  if (access == Access::kWrite && !was_dirty) {
    table_.of(page.split_index)[index].state = Subpage::State::kDirty;
    pages_.mark_subpages_changed(page);
  }
  return {};
}

bool Subpages::should_join_at(Page& page, Address address) {
  const std::uint32_t index = index_at(address);
  const std::uint8_t run = table_.of(page.split_index)[index].run = run_before(page, index);
  return run >= kLongRun || disk_.is_nearly_full();
}

std::uint8_t Subpages::run_before(Page& page, std::size_t index) {
  constexpr std::size_t kRecent = 8;  // other streams' subpages may come in between
  const std::span<Subpage> subpages = table_.of(page.split_index);
  // A run through whole pages may be going on into this one, at either end.
  const PageIndex neighbour = pages_.index(page) + (index == 0 ? -1 : 1);
  if ((index == 0 || index == subpages.size() - 1) &&
      policy_.replacement.was_just_touched(neighbour) && pages_[neighbour].has_frame() &&
      policy_.sparse_access.page_reads_in_a_row() != 0 &&
      pages_[neighbour].history.sparse_touches == 0) {
    return kLongRun;
  }
  for (const int step : {-1, 1, -2, 2}) {
    if (index + step >= subpages.size()) continue;
    const Subpage& near = subpages[index + step];
    if (near.is_resident() && table_.age(near) <= kRecent) return near.run + 1;
  }
  return 0;
}

Status Subpages::load(Page& page, Address address, Access access) {
  assert(has_room() && !is_resident(page, address));
  const std::uint32_t index = index_at(address);
  Subpage& subpage = table_.of(page.split_index)[index];
  const SlotReader reader(disk_, page.backing, index * config_.subpage_size, subpage.checksum);
  ++resident_;
  policy_.sparse_access.record_subpage_read(address);
  if (needs_write_behind()) io_.wake_one();
  const Pages::Busy busy(pages_, page);
  Status status;
  {
    const Unlocked unlocked(pages_.lock());
    status = backend_.subpages()->install(range_of(page, index), reader, access);
  }
  if (!status.ok()) {
    --resident_;
    return status;
  }
  table_.enqueue({page.split_index, index});
  subpage.state = access == Access::kWrite ? Subpage::State::kDirty : Subpage::State::kClean;
  pages_.mark_subpages_changed(page);
  return {};
}

Status Subpages::evict(Page& page, std::uint32_t index) {
  assert(page.is_busy());
  Subpage& subpage = table_.of(page.split_index)[index];
  const Range range = range_of(page, index);
  pages_.mark_subpages_changed(page);
  {
    const Unlocked unlocked(pages_.lock());
    if (subpage.state == Subpage::State::kDirty) {
      EBBTIDE_TRY(backend_.subpages()->protect(range, Access::kRead));
      EBBTIDE_TRY(disk_.save_part(page.backing, index * range.size,
                                  {bytes_at(range.start), range.size}, subpage.checksum));
    }
    EBBTIDE_TRY(backend_.subpages()->remove(range));
  }
  subpage.state = Subpage::State::kAbsent;
  --resident_;
  return {};
}

// There is no progress if every resident subpage lies in a busy page.
Status Subpages::evict_oldest(bool& progress) {
  progress = false;
  for (std::size_t tried = 0; tried < resident_; ++tried) {
    const std::optional<SubpageTable::Arrival> oldest = table_.dequeue();
    if (!oldest) break;
    Page& page = pages_[table_.page(oldest->split)];
    if (page.is_busy()) {
      table_.enqueue(*oldest);
      continue;
    }
    progress = true;
    const Pages::Busy busy(pages_, page);
    const Status status = evict(page, oldest->index);
    if (!status.ok()) table_.enqueue(*oldest);
    return status;
  }
  return {};
}

bool Subpages::may_take_frame() const {
  const std::size_t paid = capacity(frames_.subpage_frames());
  return paid < max_resident_ && paid == limit() && frames_.subpage_frames() < max_frames();
}

// The two thresholds make the writes come in batches.
bool Subpages::needs_write_behind() {
  const std::size_t allowed = limit();
  const std::size_t spare = allowed - std::min(allowed, resident_);
  if (spare >= allowed / 32 || may_take_frame()) {
    is_writing_behind_ = false;
  } else if (spare < allowed / 128) {
    is_writing_behind_ = true;
  }
  return is_writing_behind_;
}

bool Subpages::should_yield() const {
  constexpr std::size_t kLongWithoutSubpages = 32;
  const std::size_t held = frames_.subpage_frames();
  return held != 0 && (policy_.sparse_access.page_reads_in_a_row() > kLongWithoutSubpages ||
                       disk_.is_nearly_full() || held > max_frames() + 1);
}

Status Subpages::shed(bool& progress) {
  progress = has_spare_frame();
  if (!progress) return evict_oldest(progress);
  frames_.release_subpage_frame();
  return {};
}

std::uint32_t Subpages::index_at(Address address) const {
  return static_cast<std::uint32_t>(address % pages_.page_size() / config_.subpage_size);
}

Range Subpages::range_of(const Page& page, std::size_t index) const {
  return {pages_.address(page) + index * config_.subpage_size, config_.subpage_size};
}

bool Subpages::has_spare_frame() const {
  return frames_.subpage_frames() != 0 && resident_ <= capacity(frames_.subpage_frames() - 1);
}

std::size_t Subpages::capacity(std::size_t frames) const {
  return frames * pages_.page_size() / bytes_each_;
}

// How many subpages may be in memory, given the frames that pay and the mappings that are left.
std::size_t Subpages::limit() const {
  constexpr std::int64_t kFewest = 16;  // several threads' instructions must get their operands
  return std::min({capacity(frames_.subpage_frames()), max_resident_,
                   static_cast<std::size_t>(std::max(frames_.units_left(), kFewest))});
}

// Whole pages keep the floor and an eighth of the frames, for streams that run at the same time.
std::size_t Subpages::max_frames() const {
  const std::size_t allowed = frames_.count() + std::max(frames_.allowance(), std::int64_t{0});
  const std::size_t unpinned = allowed - std::min(allowed, pages_.pinned_count());
  return std::max<std::size_t>(unpinned - std::min(unpinned, config_.floor + unpinned / 8), 1);
}

}  // namespace ebbtide
