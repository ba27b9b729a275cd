// One process's mapping of the job's accounts: rows, spill slots and frames shared by forks.
// The launcher creates it; a device of the library creates a private one with a single row.
#pragma once

#include <optional>
#include <span>

#include "base/status.hpp"
#include "ledger/id_table.hpp"
#include "platform/descriptor.hpp"

namespace ebbtide {

struct SavedCopy {
  Slot slot;
  std::uint32_t checksum;
};

// Signal-safe. Calls that take or clear rows are made by one thread at a time.
class Ledger {
 public:
  ~Ledger();
  Status create(const JobSettings& settings);
  // `inode` guards against a path in /proc whose process has gone and been replaced.
  Status open(const char* path, std::uint64_t inode);
  // These do not map the ledger, which small programs never need and others may be unable to.
  static void mark_preloaded(const char* path, std::uint64_t inode);
  static void mark_outsider(const char* path, std::uint64_t inode);

  const JobSettings& settings() const { return header_->settings; }
  JobTotals& totals() const { return header_->totals; }
  Row& row(RowIndex index) const { return rows_[index]; }
  std::span<Row> rows() const { return {rows_, static_cast<std::size_t>(totals().rows_ever)}; }
  Descriptor& file() { return file_; }

  // At first the budget is `max_budget`, with no headroom.
  std::int64_t budget() const { return totals().budget; }
  std::int64_t headroom() const { return totals().headroom; }
  // `budget` is at most `max_budget`. Every process wakes up, and gives up any frames beyond it.
  void set_budget(std::int64_t budget, std::int64_t headroom);

  // The row stays taken for as long as the open file description behind `lock` exists. `lock` has
  // the ledger's file open, and may have another afterwards.
  Status take_row(Descriptor& lock, RowIndex& index);
  // Clears the rows of dead processes, and repairs what they left half done. `own` is the row that
  // file() has locked, if any.
  void reap(std::optional<RowIndex> own);

  // Frames and unpageable memory as the rows report them.
  std::int64_t counted_bytes() const;
  std::int64_t shared_bytes() const { return totals().shares.claimed * settings().page_size; }
  std::int64_t resident_bytes() const;
  std::int64_t live_bytes() const;
  void record_peak();  // of counted_bytes()
  // Makes every process's budget monitor look at the ledger now.
  void wake_all();

  // The launcher calls these around its measurement of the whole job, which replaces the guesses
  // in the rows.
  void begin_survey();
  void end_survey(std::int64_t unseen_bytes);

  std::optional<Slot> claim_slot(RowIndex row);
  void release_slot(RowIndex row, Slot slot);
  bool slot_is_private(Slot slot) const { return slots_.holders(slot) == 1; }

  std::optional<Share> claim_share(RowIndex row);
  void release_share(RowIndex row, Share share);
  bool share_is_private(Share share) const { return shares_.holders(share) == 1; }
  // The first holder to write a shared frame out leaves the copy here for the others.
  void offer_copy(RowIndex row, Share share, SavedCopy copy);
  bool has_copy(Share share) const { return share_records_[share].copy != 0; }
  // The share has a copy, and the row holds the share but not yet that copy's slot.
  SavedCopy take_copy(RowIndex row, Share share);
  // A shared frame's memory is freed only when every holder has dropped it: this asks them to.
  void mark_leaving(RowIndex row, Share share);
  void mark_staying(RowIndex row, Share share);
  bool is_leaving(Share share) const { return share_records_[share].leaving; }

  std::optional<PromisedPage> claim_promised_page(RowIndex row);
  void release_promised_page(RowIndex row, PromisedPage page);
  bool promised_page_is_private(PromisedPage page) const {
    return promised_pages_.holders(page) == 1;
  }

  // Gives a child of a fork every slot, share and promised page of its parent.
  void share_with_child(RowIndex parent, RowIndex child);

 private:
  struct alignas(64) Header {
    std::uint64_t magic;
    JobSettings settings;
    JobTotals totals;
  };
  struct ShareRecord {
    std::atomic<std::uint64_t> copy;  // (slot + 1, checksum), or 0
    std::atomic<bool> leaving;
  };

  static Slot slot_of(std::uint64_t copy) { return static_cast<Slot>(copy >> 32) - 1; }
  static std::size_t bytes_for(const JobSettings& settings);
  Status map(Descriptor& source, std::size_t bytes);
  void lay_out();
  bool has_lock_files() const { return settings().lock_files_path[0] != '\0'; }
  // Returns 0, -EAGAIN if another holds the lock, or another negative errno.
  long lock_row(Descriptor& lock, RowIndex index);
  // Does `work` if nobody else holds the lock, and returns whether it did.
  bool while_locked(RowIndex index, void (*work)(Ledger&, RowIndex));
  void clear_row(RowIndex index);
  void clear_leaving(Share share);
  void clear_record(Share share);
  void repair();

  Descriptor file_;
  std::size_t bytes_ = 0;
  Header* header_ = nullptr;
  Row* rows_ = nullptr;
  ShareRecord* share_records_ = nullptr;
  IdTable slots_;
  IdTable shares_;
  IdTable promised_pages_;
};

}  // namespace ebbtide
