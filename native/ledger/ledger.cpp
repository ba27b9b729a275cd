#include "ledger/ledger.hpp"

#include <fcntl.h>

#include "platform/memory.hpp"

namespace ebbtide {
namespace {

// The launcher and the preload must come from one build. The sizes catch most mismatches.
constexpr std::uint64_t kMagic =
    0xEBB7'1DE0'0000'0000 | sizeof(JobSettings) << 21 | sizeof(JobTotals) << 10 | sizeof(Row);

Status ledger_status(long result) { return status_of(result, Failure::kLedger); }

// As many as disk and memory can hold. A ledger without shares is a device's, and admits nothing.
std::uint32_t max_promised_pages(const JobSettings& settings) {
  return settings.shares == 0 ? 0 : settings.slots + settings.shares;
}

void set_flag(const char* path, std::uint64_t inode, std::int64_t offset) {
  struct stat found{};
  if (Descriptor::stat(path, found) < 0 || found.st_ino != inode) return;
  Descriptor file;
  const bool yes = true;
  if (file.open(path, O_WRONLY) == 0) file.write_at(&yes, 1, offset);
}

// Brackets a change to a row's ids, so that a death in the middle of it is noticed.
class Update {
 public:
  explicit Update(Row& row) : row_(row) { ++row_.updates_begun; }
  Update(const Update&) = delete;
  Update& operator=(const Update&) = delete;
  ~Update() { ++row_.updates_ended; }

 private:
  Row& row_;
};

}  // namespace

Ledger::~Ledger() {
  if (header_ != nullptr) sys::unmap(header_, bytes_);
}

std::size_t Ledger::bytes_for(const JobSettings& settings) {
  return sizeof(Header) + settings.rows * sizeof(Row) + settings.shares * sizeof(ShareRecord) +
         IdTable::bytes_for(settings.slots, settings.rows) +
         IdTable::bytes_for(settings.shares, settings.rows) +
         IdTable::bytes_for(max_promised_pages(settings), settings.rows);
}

Status Ledger::create(const JobSettings& settings) {
  Descriptor source;
  EBBTIDE_TRY(ledger_status(source.create("ebbtide-ledger")));
  EBBTIDE_TRY(ledger_status(source.truncate(static_cast<std::int64_t>(bytes_for(settings)))));
  EBBTIDE_TRY(map(source, bytes_for(settings)));
  header_->settings = settings;
  header_->magic = kMagic;
  totals().budget = settings.max_budget;
  totals().spill_capacity = settings.slots * settings.page_size;
  lay_out();
  return {};
}

Status Ledger::open(const char* path, std::uint64_t inode) {
  struct stat found{};
  EBBTIDE_TRY(ledger_status(Descriptor::stat(path, found)));
  if (found.st_ino != inode || static_cast<std::size_t>(found.st_size) < sizeof(Header)) {
    return {Failure::kLedger, ESTALE};
  }
  Descriptor source;
  EBBTIDE_TRY(ledger_status(source.open(path, O_RDWR)));
  EBBTIDE_TRY(map(source, found.st_size));
  if (header_->magic != kMagic || bytes_for(settings()) != bytes_) {
    return {Failure::kLedger, EPROTO};
  }
  lay_out();
  return {};
}

void Ledger::mark_preloaded(const char* path, std::uint64_t inode) {
  set_flag(path, inode, offsetof(Header, totals.preloaded));
}

void Ledger::mark_outsider(const char* path, std::uint64_t inode) {
  set_flag(path, inode, offsetof(Header, totals.has_outsider));
}

// A mapping keeps its open file description alive, in forked children too. So the row's lock needs
// another description.
Status Ledger::map(Descriptor& source, std::size_t bytes) {
  const long start = source.map(bytes);
  EBBTIDE_TRY(ledger_status(start));
  header_ = reinterpret_cast<Header*>(start);
  bytes_ = bytes;
  return ledger_status(file_.reopen(source, O_RDWR));
}

void Ledger::lay_out() {
  rows_ = reinterpret_cast<Row*>(header_ + 1);
  share_records_ = reinterpret_cast<ShareRecord*>(rows_ + settings().rows);
  auto* tables = reinterpret_cast<std::byte*>(share_records_ + settings().shares);
  slots_ = IdTable(totals().slots, tables, settings().slots);
  tables += IdTable::bytes_for(settings().slots, settings().rows);
  shares_ = IdTable(totals().shares, tables, settings().shares);
  tables += IdTable::bytes_for(settings().shares, settings().rows);
  promised_pages_ = IdTable(totals().promised_pages, tables, max_promised_pages(settings()));
}

void Ledger::set_budget(std::int64_t budget, std::int64_t headroom) {
  totals().headroom = headroom;
  totals().budget = budget;
  wake_all();
}

Status Ledger::take_row(Descriptor& lock, RowIndex& index) {
  for (index = 0; index < settings().rows; ++index) {
    const long locked = lock_row(lock, index);
    if (locked == -EAGAIN) continue;
    EBBTIDE_TRY(ledger_status(locked));
    clear_row(index);
    raise_to(totals().rows_ever, index + std::int64_t{1});
    rows_[index].taken = true;
    return {};
  }
  return {Failure::kLedger, EUSERS};
}

void Ledger::reap(std::optional<RowIndex> own) {
  for (RowIndex index = 0; index < rows().size(); ++index) {
    if (index == own || !rows_[index].taken) continue;
    if (while_locked(index, [](Ledger& self, RowIndex dead) { self.clear_row(dead); })) wake_all();
  }
  const RowIndex repair_lock = settings().rows;  // the lock after the rows' own
  if (totals().repaired_updates != totals().torn_updates) {
    while_locked(repair_lock, [](Ledger& self, RowIndex) { self.repair(); });
  }
}

void Ledger::clear_row(RowIndex index) {
  Row& row = rows_[index];
  if (!row.taken) return;
  ++row.generation;
  if (row.updates_begun != row.updates_ended) {
    ++totals().torn_updates;
    row.updates_ended = row.updates_begun.load();
  }
  row.asked_bytes = 0;
  promised_pages_.for_each_held(index,
                                [&](PromisedPage page) { release_promised_page(index, page); });
  shares_.for_each_held(index, [&](Share share) {
    if (!has_copy(share)) mark_staying(index, share);  // it may have died while writing it out
    release_share(index, share);
  });
  slots_.for_each_held(index, [&](Slot slot) { release_slot(index, slot); });
  for (Tally* tally :
       {&row.frame_bytes, &row.fixed_bytes, &row.unpageable_bytes, &row.shared_subpage_bytes,
        &row.expected_bytes, &row.live_bytes, &row.promised_bytes, &row.wanted_bytes,
        &row.wanted_until, &row.heartbeat, &row.claimed_bytes, &row.monitor_thread, &row.mappings,
        &row.max_mappings, &row.forked_bytes, &row.faulted_bytes, &row.surveying_faulted_bytes,
        &row.surveyed_faulted_bytes, &row.process_id}) {
    *tally = 0;
  }
  row.taken = false;
}

std::int64_t Ledger::resident_bytes() const {
  std::int64_t total = shared_bytes();
  for (const Row& row : rows()) total += row.frame_bytes;
  return total;
}

std::int64_t Ledger::counted_bytes() const {
  std::int64_t total = resident_bytes();
  for (const Row& row : rows()) total += row.unpageable_bytes;
  return total;
}

std::int64_t Ledger::live_bytes() const {
  std::int64_t total = 0;
  for (const Row& row : rows()) total += row.live_bytes.load(std::memory_order_relaxed);
  return total;
}

void Ledger::record_peak() { raise_to(totals().peak_counted_bytes, counted_bytes()); }

void Ledger::wake_all() {
  ++totals().wake_word;
  futex_wake(totals().wake_word, INT32_MAX, FutexScope::kJob);
}

void Ledger::begin_survey() {
  totals().shared_memory_surveying = totals().shared_memory_added.load();
  for (Row& row : rows()) row.surveying_faulted_bytes = row.faulted_bytes.load();
}

void Ledger::end_survey(std::int64_t unseen_bytes) {
  const std::int64_t growth = unseen_bytes - totals().unseen_bytes.exchange(unseen_bytes);
  for (Row& row : rows()) row.surveyed_faulted_bytes = row.surveying_faulted_bytes.load();
  totals().shared_memory_surveyed = totals().shared_memory_surveying.load();
  if (growth > settings().page_size) wake_all();
}

std::optional<Slot> Ledger::claim_slot(RowIndex row) {
  const Update update(rows_[row]);
  return slots_.claim(row);
}

void Ledger::release_slot(RowIndex row, Slot slot) {
  const Update update(rows_[row]);
  slots_.release(row, slot, [] {});
}

std::optional<Share> Ledger::claim_share(RowIndex row) {
  const Update update(rows_[row]);
  return shares_.claim(row);
}

void Ledger::release_share(RowIndex row, Share share) {
  const Update update(rows_[row]);
  shares_.release(row, share, [&] { clear_record(share); });
  ++totals().share_changes;
}

void Ledger::clear_record(Share share) {
  clear_leaving(share);
  if (const std::uint64_t copy = share_records_[share].copy.exchange(0)) {
    slots_.drop_holder(slot_of(copy), [] {});
  }
}

void Ledger::offer_copy(RowIndex row, Share share, SavedCopy copy) {
  const Update update(rows_[row]);
  slots_.add_holder(copy.slot);
  std::uint64_t none = 0;
  const std::uint64_t packed = (copy.slot + std::uint64_t{1}) << 32 | copy.checksum;
  if (!share_records_[share].copy.compare_exchange_strong(none, packed)) {
    slots_.drop_holder(copy.slot, [] {});
  }
}

SavedCopy Ledger::take_copy(RowIndex row, Share share) {
  const std::uint64_t copy = share_records_[share].copy;
  const Update update(rows_[row]);
  slots_.hold(row, slot_of(copy));
  return SavedCopy{slot_of(copy), static_cast<std::uint32_t>(copy)};
}

void Ledger::mark_leaving(RowIndex row, Share share) {
  const Update update(rows_[row]);
  if (share_records_[share].leaving.exchange(true)) return;
  ++totals().shares_leaving;
  ++totals().share_changes;
  wake_all();
}

void Ledger::mark_staying(RowIndex row, Share share) {
  const Update update(rows_[row]);
  clear_leaving(share);
}

void Ledger::clear_leaving(Share share) {
  if (share_records_[share].leaving.exchange(false)) --totals().shares_leaving;
}

std::optional<PromisedPage> Ledger::claim_promised_page(RowIndex row) {
  const Update update(rows_[row]);
  return promised_pages_.claim(row);
}

void Ledger::release_promised_page(RowIndex row, PromisedPage page) {
  const Update update(rows_[row]);
  promised_pages_.release(row, page, [] {});
}

void Ledger::share_with_child(RowIndex parent, RowIndex child) {
  const Update update(rows_[child]);
  for (IdTable* table : {&slots_, &shares_, &promised_pages_}) {
    table->for_each_held(parent, [&](IdTable::Id id) { table->hold(child, id); });
  }
}

}  // namespace ebbtide
