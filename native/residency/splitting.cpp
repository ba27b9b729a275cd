// Small pages where large ones thrash. A column walk or a random gather uses a few bytes of each
// page that it brings in. Such pages are *split* as they are evicted: they keep their slots, and
// come back piece by piece. A run through the pieces, a pin or a fork joins a page again.
//
// Pieces are paid for in *credits*: frames that are charged to the process, but do not exist.
#include "platform/checksum.hpp"
#include "residency/residency.hpp"

namespace ebbtide {
namespace {

// The kernel's records of one mapping, and of the hole beside it.
constexpr std::size_t kPieceOverhead = 768;
// Each costs a page table and its records, which cannot be shed.
constexpr std::size_t kSplitsPerFrame = 16;
// One quick pass, as over a few columns of a table, is cheaper in whole pages.
constexpr int kGlances = 2;
constexpr int kThrashing = 96;
// About as many pieces as can be read in the time of a whole page.
constexpr int kLongRun = 16;

}  // namespace

void Residency::note_pace(Page& page, Address address, bool is_sparse) {
  page.glances = is_sparse ? std::min(page.glances + 1, kGlances) : 0;
  const bool was_read = page.has_frame() ? page.queue == Queue::kFetched
                                         : page.home.needs_transfer() && has_contents(page);
  if (!was_read) return;
  hurried_reads_ = std::clamp(hurried_reads_ + (is_sparse ? 1 : -8), 0, 2 * kThrashing);
  ++reads_since_piece_;
  last_read_at_.store(address, std::memory_order_relaxed);
}

// For a page that is parked, clean and neither busy nor pinned. If it is worth splitting, this
// releases the lock, and may take its frame.
void Residency::split_if_glanced(Page& page) {
  if (config_.max_subpages == 0 || page.glances < kGlances || hurried_reads_ < kThrashing ||
      forking_ || is_disk_tight() || page.home.kind != Backing::Kind::kDisk ||
      !account_.ledger().slot_is_private(page.home.place)) {
    return;
  }
  const std::optional<Split> split = pieces_.claim(table_.index(page), kSplitsPerFrame * frames());
  if (!split) return;
  {
    const Busy busy(*this, page);
    const Unlocked unlocked(lock_);
    const std::byte* view = backend_.host_view(page.frame);
    std::size_t offset = 0;
    for (Piece& piece : pieces_.of(*split)) {
      piece.checksum = checksum(view + offset, config_.subpage_size, offset);
      offset += config_.subpage_size;
    }
  }
  keep_idle(take_frame(page));
  set_state(page, State::kSplit);
  page.split = *split;
}

// Leaves the page split, with the piece in memory, or else absent or whole.
Status Residency::fault_on_piece(Page& page, Address address, std::optional<Access> access,
                                 FaultingThread& thread, bool& served) {
  const auto index =
      static_cast<std::uint32_t>((address % table_.page_size()) / config_.subpage_size);
  for (int failures = 0;;) {
    const Stall stall(*this);
    while (page.busy || forking_) changed_.wait(lock_);
    if (page.state != State::kSplit) return {};
    Piece& piece = pieces_.of(page.split)[index];
    if (piece.state != Piece::State::kAbsent) {
      const bool repeated = thread.repeats(address, page);
      served = !repeated || piece.state == Piece::State::kClean;
      const bool writes =
          repeated || access != Access::kRead || piece.state == Piece::State::kDirty;
      EBBTIDE_TRY(backend_.fine()->protect_piece(range_of(page, index),
                                                 writes ? Access::kWrite : Access::kRead));
      if (writes && std::exchange(piece.state, Piece::State::kDirty) == Piece::State::kClean) {
        ++page.version;
      }
      return {};
    }
    piece.run = run_before(page, index);
    if (piece.run >= kLongRun || is_disk_tight()) return join(page);
    if (resident_pieces_ < piece_limit()) {
      last_read_at_.store(address, std::memory_order_relaxed);
      return load_piece(page, index, access.value_or(Access::kRead));
    }
    if (const Status status = make_room_for_piece(); !status.ok() && ++failures == kAttempts) {
      return status;
    }
  }
}

// Pieces in memory keep their slots, so a job that needs memory and disk alike must do without.
bool Residency::is_disk_tight() const {
  constexpr std::int64_t kSpareSlots = 32;
  const JobTotals& totals = account_.ledger().totals();
  return (totals.slots.claimed + kSpareSlots) * static_cast<std::int64_t>(table_.page_size()) >
         totals.spill_capacity;
}

Range Residency::range_of(const Page& page, std::size_t piece) const {
  return {table_.address(page) + piece * config_.subpage_size, config_.subpage_size};
}

std::uint8_t Residency::run_before(Page& page, std::size_t index) {
  const std::span<Piece> pieces = pieces_.of(page.split);
  // A run through whole pages goes on into this one.
  const PageIndex before = table_.index(page) + (index == 0 ? -1 : 1);
  if ((index == 0 || index == pieces.size() - 1) && policy_.was_just_touched(before) &&
      table_[before].has_frame() && reads_since_piece_ != 0 && table_[before].glances == 0) {
    return kLongRun;
  }
  for (const int step : {-1, 1, -2, 2}) {
    if (index + step >= pieces.size()) continue;
    const Piece& neighbour = pieces[index + step];
    if (neighbour.state != Piece::State::kAbsent && pieces_.age(neighbour) <= 8) {
      return neighbour.run + 1;
    }
  }
  return 0;
}

Status Residency::load_piece(Page& page, std::uint32_t index, Access access) {
  FineBackend& fine = *backend_.fine();
  Piece& piece = pieces_.of(page.split)[index];
  const Range range = range_of(page, index);
  ++resident_pieces_;
  reads_since_piece_ = 0;
  if (needs_room_for_pieces()) wake_io_thread();
  const Busy busy(*this, page);
  Status status;
  {
    const Unlocked unlocked(lock_);
    std::byte* staged = nullptr;
    status = fine.create_piece(range.size, staged);
    if (status.ok()) {
      status =
          tiers_.load_piece(page.home, index * range.size, {staged, range.size}, piece.checksum);
      if (status.ok()) status = fine.attach_piece(staged, range, access);
      if (!status.ok()) fine.destroy_piece(staged, range.size);
    }
  }
  if (!status.ok()) {
    --resident_pieces_;
    return status;
  }
  pieces_.enqueue({page.split, index});
  piece.state = access == Access::kWrite ? Piece::State::kDirty : Piece::State::kClean;
  ++page.version;
  return {};
}

// For a busy page. Releases the lock.
Status Residency::evict_piece(Page& page, std::uint32_t index) {
  FineBackend& fine = *backend_.fine();
  Piece& piece = pieces_.of(page.split)[index];
  const Range range = range_of(page, index);
  ++page.version;
  {
    const Unlocked unlocked(lock_);
    if (piece.state == Piece::State::kDirty) {
      EBBTIDE_TRY(fine.protect_piece(range, Access::kRead));
      EBBTIDE_TRY(tiers_.save_piece(page.home, index * range.size,
                                    {bytes_at(range.start), range.size}, piece.checksum));
    }
    EBBTIDE_TRY(fine.vacate_piece(range));
  }
  piece.state = Piece::State::kAbsent;
  --resident_pieces_;
  return {};
}

// Clears `progress` if every piece lies in a busy page.
Status Residency::evict_oldest_piece(bool& progress) {
  progress = false;
  for (std::size_t tried = 0; tried < resident_pieces_; ++tried) {
    const std::optional<PieceTable::Arrival> oldest = pieces_.dequeue();
    if (!oldest) break;
    Page& page = table_[pieces_.page(oldest->split)];
    if (page.busy) {
      pieces_.enqueue(*oldest);
      continue;
    }
    progress = true;
    const Busy busy(*this, page);
    const Status status = evict_piece(page, oldest->index);
    if (!status.ok()) pieces_.enqueue(*oldest);
    return status;
  }
  return {};
}

// Takes a split page that is not busy to absent. Releases the lock.
Status Residency::join(Page& page) {
  const Busy busy(*this, page);
  const std::span<Piece> pieces = pieces_.of(page.split);
  for (std::uint32_t index = 0; index < pieces.size(); ++index) {
    for (int failures = 0; pieces[index].state == Piece::State::kDirty;) {
      const Status status = evict_piece(page, index);
      if (!status.ok() && ++failures == kAttempts) return status;
    }
  }
  EBBTIDE_TRY(drop_pieces(page));
  page.home.checksum = 0;
  for (const Piece& piece : pieces) page.home.checksum += piece.checksum;
  page.home.life = use(page).life;
  return {};
}

Status Residency::join_all() {
  for (Split split = 0; split < pieces_.splits_ever(); ++split) {
    Page& page = table_[pieces_.page(split)];
    if (page.state == State::kSplit) EBBTIDE_TRY(join(page));
  }
  return {};
}

// Takes a split page to absent, and forgets what its dirty pieces held.
Status Residency::drop_pieces(Page& page) {
  EBBTIDE_TRY(backend_.vacate(table_.address(page)));
  for (Piece& piece : pieces_.of(page.split)) {
    if (std::exchange(piece.state, Piece::State::kAbsent) != Piece::State::kAbsent) {
      --resident_pieces_;
    }
  }
  pieces_.release(page.split);
  set_state(page, State::kAbsent);
  page.glances = 0;
  while (credits_ != 0 && resident_pieces_ <= piece_capacity(credits_ - 1)) return_credit();
  return {};
}

// A piece that turns out to be alive is opened again by its next fault.
void Residency::drop_pieces_if_dead(Page& page) {
  if (!use(page).is_free()) return;
  ++page.version;
  if (backend_.fine()->protect_piece(table_.range(page), Access::kNone).ok() &&
      use(page).is_free()) {
    static_cast<void>(empty(page));
  }
}

std::size_t Residency::piece_capacity(std::size_t credits) const {
  return credits * table_.page_size() / (config_.subpage_size + kPieceOverhead);
}

// How many pieces may be in memory with the credits that are held, and the mappings that are left.
std::size_t Residency::piece_limit() const {
  constexpr std::int64_t kFewest = 16;  // several threads' instructions must get their operands
  const std::int64_t mappable = static_cast<std::int64_t>(resident_pieces_) + units_left();
  return std::min({piece_capacity(credits_), config_.max_subpages,
                   static_cast<std::size_t>(std::max(mappable, kFewest))});
}

// Of the frames that the budget allows, whole pages keep enough for the streams that run beside
// the walk.
std::size_t Residency::max_credits() const {
  const std::size_t allowed = frames() + std::max(leeway(), std::int64_t{0});
  const std::size_t loose = allowed - std::min(allowed, pinned_pages_);
  return std::max<std::size_t>(loose - std::min(loose, config_.floor + loose / 8), 1);
}

bool Residency::may_take_credit() const {
  const std::size_t capacity = piece_capacity(credits_);
  return capacity < config_.max_subpages && capacity == piece_limit() && credits_ < max_credits();
}

void Residency::return_credit() {
  --credits_;
  account_.give_back();
}

// One step, after which the caller looks again.
Status Residency::make_room_for_piece() {
  if (may_take_credit()) {
    if (const std::optional<Frame> frame = frame_without_waiting()) {
      backend_.destroy_frame(*frame);
      ++credits_;
      return {};
    }
    if (Page* victim = choose_victim(true)) return evict(*victim);
  }
  bool progress = false;
  EBBTIDE_TRY(evict_oldest_piece(progress));
  if (progress) return {};
  if (busy_pages_ != 0) {
    changed_.wait(lock_);
  } else {
    account_.take();  // all else is pinned
    ++credits_;
  }
  return {};
}

// Movers write pieces behind, in batches, so that a fault finds room.
bool Residency::needs_room_for_pieces() {
  const std::size_t capacity = piece_limit();
  const std::size_t spare = capacity - std::min(capacity, resident_pieces_);
  if (spare >= capacity / 32 || may_take_credit())
    clearing_pieces_ = false;
  else if (spare < capacity / 128)
    clearing_pieces_ = true;
  return clearing_pieces_;
}

// Whether pieces, rather than whole pages, should be the next to give up memory.
bool Residency::pieces_should_yield() const {
  constexpr std::size_t kLongWithout = 32;
  return credits_ != 0 &&
         (reads_since_piece_ > kLongWithout || is_disk_tight() || credits_ > max_credits() + 1);
}

// One step towards returning a credit.
Status Residency::shed_pieces(bool& progress) {
  progress = credits_ != 0 && resident_pieces_ <= piece_capacity(credits_ - 1);
  if (!progress) return evict_oldest_piece(progress);
  return_credit();
  return {};
}

}  // namespace ebbtide
