// Correcting the ledger after a process has died in the middle of an update.
//
// Such a death leaves an id with a holder that does not exist, or a total that is off by one. The
// rows' bits and the shares' records are the truth. The repair compares the counts with them at a
// moment when no row is being updated, and nobody waits for it: if a row changes meanwhile, a later
// reap tries again, so in a job that pages without a pause the repair can take long to come. An
// error that it has measured stays the same until it is corrected.
#include "ledger/ledger.hpp"
#include "platform/mapped_array.hpp"

namespace ebbtide {
namespace {

// How many updates there have been; null while one is under way.
std::optional<std::int64_t> finished_updates(std::span<const Row> rows) {
  std::int64_t total = 0;
  for (const Row& row : rows) {
    const std::int64_t ended = row.updates_ended;
    if (row.updates_begun != ended) return std::nullopt;
    total += ended;
  }
  return total;
}

// The errors of one table.
class Errors {
 public:
  Errors(IdTable& table, IdUsage& usage) : table_(table), usage_(usage) {}

  [[nodiscard]] bool measure(std::size_t rows) {
    if (!false_holders_.grow(usage_.ever)) return false;
    false_claims_ = usage_.claimed;
    for (IdTable::Id id = 0; id < false_holders_.size(); ++id) {
      const std::uint32_t holders = table_.holders(id);
      if (holders == 0) continue;
      false_holders_[id] = holders;
      --false_claims_;
    }
    for (RowIndex row = 0; row < rows; ++row) {
      table_.for_each_held(row, [&](IdTable::Id id) { count_true_holder(id); });
    }
    return true;
  }

  void count_true_holder(IdTable::Id id) {
    if (id < false_holders_.size()) --false_holders_[id];
  }

  template <class OnLast>
  void correct(OnLast on_last) {
    usage_.claimed -= false_claims_;
    for (IdTable::Id id = 0; id < false_holders_.size(); ++id) {
      for (auto left = false_holders_[id]; left != 0; --left) {
        table_.drop_holder(id, [&] { on_last(id); });
      }
    }
    usage_.lowest_free = 0;
  }

 private:
  IdTable& table_;
  IdUsage& usage_;
  MappedArray<std::uint32_t> false_holders_;
  std::int64_t false_claims_ = 0;
};

}  // namespace

// The caller holds the lock that lets one process repair at a time.
void Ledger::repair() {
  const std::int64_t torn = totals().torn_updates;
  const std::optional<std::int64_t> updates = finished_updates(rows());
  if (!updates) return;

  Errors slots(slots_, totals().slots), shares(shares_, totals().shares),
      pages(promised_pages_, totals().promised_pages);
  for (Errors* errors : {&slots, &shares, &pages}) {
    if (!errors->measure(rows().size())) return;
  }
  std::int64_t false_leaving = totals().shares_leaving;
  for (Share share = 0; share < totals().shares.ever; ++share) {
    if (is_leaving(share)) --false_leaving;
    if (const std::uint64_t copy = share_records_[share].copy)
      slots.count_true_holder(slot_of(copy));
  }
  if (finished_updates(rows()) != updates) return;

  totals().shares_leaving -= false_leaving;
  slots.correct([](Slot) {});
  pages.correct([](PromisedPage) {});
  shares.correct([&](Share share) { clear_record(share); });
  ++totals().share_changes;
  totals().repaired_updates = torn;
}

}  // namespace ebbtide
