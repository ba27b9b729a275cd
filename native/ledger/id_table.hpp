// Ids that several processes can hold at once. Each has a count of holders, and each row a bit
// for each id that it holds, so that a dead process's ids can be released for it.
#pragma once

#include <bit>
#include <optional>

#include "ledger/layout.hpp"

namespace ebbtide {

// A view of shared memory. Any thread may claim and release for its process's row.
class IdTable {
 public:
  using Id = std::uint32_t;

  static constexpr std::size_t bytes_for(std::size_t ids, std::size_t rows) {
    return round_up(ids, 64) * sizeof(Count) + rows * round_up(ids, 64) / 8;
  }

  IdTable() = default;
  IdTable(IdUsage& usage, std::byte* memory, std::uint32_t ids)
      : usage_(&usage),
        counts_(reinterpret_cast<Count*>(memory)),
        bits_(reinterpret_cast<Word*>(memory + bytes_for(ids, 0))),
        ids_(ids) {}

  // The lowest free id, near enough.
  std::optional<Id> claim(RowIndex row);
  // Both add a holder to an id that stays held meanwhile; add_holder() adds one that is no row.
  void hold(RowIndex row, Id id);
  void add_holder(Id id) { ++counts_[id]; }
  std::uint32_t holders(Id id) const { return counts_[id]; }

  // `on_last` runs before the id can be claimed again.
  template <class OnLast>
  void release(RowIndex row, Id id, OnLast on_last) {
    word(row, id) &= ~bit(id);
    drop_holder(id, on_last);
  }
  template <class OnLast>
  void drop_holder(Id id, OnLast on_last) {
    std::uint32_t count = counts_[id];
    while (count > 1) {
      if (counts_[id].compare_exchange_weak(count, count - 1)) return;
    }
    on_last();
    free(id);
  }

  template <class Visit>
  void for_each_held(RowIndex row, Visit visit) {
    for (Id first = 0; first < usage_->ever; first += 64) {
      for (std::uint64_t held = word(row, first); held != 0; held &= held - 1) {
        visit(first + static_cast<Id>(std::countr_zero(held)));
      }
    }
  }

 private:
  using Count = std::atomic<std::uint32_t>;
  using Word = std::atomic<std::uint64_t>;

  static std::uint64_t bit(Id id) { return std::uint64_t{1} << (id % 64); }
  Word& word(RowIndex row, Id id) { return bits_[(row * round_up(ids_, 64) + id) / 64]; }
  std::optional<Id> claim_from(Id first);
  void free(Id id);

  IdUsage* usage_ = nullptr;
  Count* counts_ = nullptr;
  Word* bits_ = nullptr;
  std::uint32_t ids_ = 0;
};

}  // namespace ebbtide
