// One process's row in the ledger, and its dealings with the others over the budget.
#pragma once

#include "ledger/ledger.hpp"

namespace ebbtide {

// Signal-safe, and used under the residency lock. Amounts are in frames unless named bytes.
class Account {
 public:
  explicit Account(Ledger& ledger) : ledger_(ledger) {}
  Status open();

  Ledger& ledger() const { return ledger_; }
  RowIndex index() const { return index_; }
  Row& row() const { return ledger_.row(index_); }
  // False once the row was cleared for dead, which happens if the program closed our descriptor.
  bool is_valid() const { return row().generation == generation_; }

  std::int64_t frames() const { return row().frame_bytes / page_size(); }
  // Frames that the budget has left for the whole job; negative if it is overdrawn.
  std::int64_t room() const;
  // How many more frames this process may have; negative if it should give some up.
  std::int64_t leeway() const;
  // This process's even part of the pool, among those that hold frames.
  std::int64_t even_part() const;
  // Shared frames that should go, beyond those that already are leaving.
  std::int64_t shared_surplus() const;
  bool others_are_hungry() const;
  // Whether waiting would bring room: another process is over its part, and awake.
  bool others_will_shrink() const;

  [[nodiscard]] bool try_take();
  void take();
  void give_back() { row().frame_bytes -= page_size(); }
  void set_fixed(std::size_t frames) {
    row().fixed_bytes.store(static_cast<std::int64_t>(frames) * page_size(),
                            std::memory_order_relaxed);
  }
  // Tells the others, for a short while, that this process could use more.
  void hunger();

  // A fork: the parent takes the child's row beforehand, so that nothing is freed under the child.
  Status take_child_row();
  // `copy_bytes` is what the child is expected to copy before the launcher can measure it.
  void open_child_row(std::int64_t copy_bytes);
  void leave_child_row() { child_lock_.close(); }
  void become_child();

 private:
  std::int64_t page_size() const { return ledger_.settings().page_size; }

  Ledger& ledger_;
  RowIndex index_ = 0;
  std::int64_t generation_ = 0;
  sys::Nanoseconds last_rung_ = 0;
  Descriptor child_lock_;
  RowIndex child_index_ = 0;
};

}  // namespace ebbtide
