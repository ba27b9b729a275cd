// One process's row in the ledger, and its dealings with the other processes over the budget.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide {

// Signal-safe, and used under the residency lock. Amounts are in frames unless they are named
// bytes.
class Account {
 public:
  explicit Account(Ledger& ledger) : ledger_(ledger) {}
  Status open();

  Ledger& ledger() const { return ledger_; }
  RowIndex index() const { return index_; }
  Row& row() const { return ledger_.row(index_); }
  // False if the others have taken this process for dead, and cleared its row. That happens if the
  // program closes our descriptor.
  bool is_valid() const { return row().generation == generation_; }

  std::int64_t frames() const { return row().frame_bytes / page_size(); }
  // What the budget has left for the whole job. It is negative if the budget is overdrawn.
  std::int64_t job_frames_left() const;
  // How many more frames this process may have. It is negative if it should give some up.
  std::int64_t own_frames_left(sys::Nanoseconds now) const;
  // The frame budget divided evenly among the processes that hold frames.
  std::int64_t even_part() const;
  // How many fork-shared frames should be evicted, beyond those that already are leaving.
  std::int64_t shared_surplus(sys::Nanoseconds now) const;
  // Whether the budget is used up, and another process wants frames while this one does not.
  bool others_need_spare_frames(sys::Nanoseconds now) const;
  // Whether waiting would bring room, because a process that responds is over its part.
  bool others_will_shrink(sys::Nanoseconds now) const;

  // Each of these is for one frame.
  [[nodiscard]] bool try_charge(sys::Nanoseconds now);
  void charge() { row().frame_bytes += page_size(); }
  void refund() { row().frame_bytes -= page_size(); }
  void set_fixed(std::size_t frames) {
    row().fixed_bytes.store(static_cast<std::int64_t>(frames) * page_size(),
                            std::memory_order_relaxed);
  }
  // Tells the others, for a short while, that this process could use more.
  void request_frames(sys::Nanoseconds now);

  // The parent takes the child's row before a fork, so that nothing the child needs is released.
  Status take_child_row();
  // `copy_bytes` is what the child is expected to copy before the launcher can measure it.
  void open_child_row(std::int64_t copy_bytes);
  void leave_child_row() { child_lock_.close(); }
  void become_child();

 private:
  std::int64_t page_size() const { return ledger_.settings().page_size; }
  bool others_want_frames(sys::Nanoseconds now) const;

  Ledger& ledger_;
  RowIndex index_ = 0;
  std::int64_t generation_ = 0;
  sys::Nanoseconds woke_others_at_ = 0;
  Descriptor child_lock_;
  RowIndex child_index_ = 0;
};

}  // namespace ebbtide
