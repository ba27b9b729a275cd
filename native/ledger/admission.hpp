// Whether the job can promise to keep more bytes, in memory or on disk.
//
// The job's promises are each row's `promised_bytes` and the ledger's promised pages. A process
// announces what it asks for in its row before it adds up the others, so of two that ask at once,
// at least one sees the other.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide {

// What the job has promised, without the requests that are being decided.
std::int64_t promised_bytes(const Ledger& ledger);

// One process's promises for its blocks. It makes no system call. One thread at a time uses it.
class Admission {
 public:
  enum class Verdict : std::uint8_t {
    kGranted,
    kRefused,
    kContended,  // it depends on another process's request, so the caller should ask again
  };

  // `transit_bytes` are never promised: a page in transit has a frame and a slot at once.
  Admission(Ledger& ledger, Row& row, std::int64_t transit_bytes)
      : ledger_(ledger), row_(&row), transit_bytes_(transit_bytes) {}

  // Every grant is followed by a call to change(), with 0 if nothing came of it.
  Verdict ask(std::int64_t bytes) {
    const bool is_spare =
        block_bytes_ + bytes <= row_->promised_bytes.load(std::memory_order_relaxed);
    return is_spare ? Verdict::kGranted : ask_job(bytes);
  }
  void change(std::int64_t bytes);

  // `promise_pages()` claims a promised page for every page of the blocks counted so far.
  template <class PromisePages>
  void convert_to_pages(PromisePages promise_pages) {
    if (block_bytes_ == 0) return;
    // Meanwhile the other processes see the blocks as a request, and so wait for the outcome.
    row_->asked_bytes = block_bytes_;
    row_->promised_bytes = block_bytes_ = 0;
    promise_pages();
    row_->asked_bytes = 0;
  }
  // For a child of a fork, whose parent has converted its blocks.
  void move_to(Row& row) { row_ = &row; }

  // The part of the budget that can be promised.
  std::int64_t memory_bytes() const;

 private:
  Verdict ask_job(std::int64_t bytes);

  Ledger& ledger_;
  Row* row_;
  std::int64_t transit_bytes_;
  std::int64_t block_bytes_ = 0;
  // The row may hold this much more than the blocks, so that most requests read no other row.
  std::int64_t max_spare_ = 0;
};

}  // namespace ebbtide
