#include "ledger/id_table.hpp"

namespace ebbtide {

std::optional<IdTable::Id> IdTable::claim(RowIndex row) {
  Id hint = usage_->lowest_free;
  std::optional<Id> id = claim_from(hint);
  if (!id && hint != 0) id = claim_from(0);
  if (!id) return std::nullopt;
  usage_->lowest_free.compare_exchange_strong(hint, *id + 1);
  ++usage_->claimed;
  word(row, *id) |= bit(*id);
  return id;
}

std::optional<IdTable::Id> IdTable::claim_from(Id first) {
  for (Id id = first; id < ids_; ++id) {
    std::uint32_t count = counts_[id].load(std::memory_order_relaxed);
    if (count != 0) continue;
    raise_to(usage_->ever, id + std::int64_t{1});  // first, so that a repair sees every count
    if (counts_[id].compare_exchange_strong(count, 1)) return id;
  }
  return std::nullopt;
}

void IdTable::hold(RowIndex row, Id id) {
  add_holder(id);
  word(row, id) |= bit(id);
}

void IdTable::free(Id id) {
  counts_[id] = 0;
  --usage_->claimed;
  Id hint = usage_->lowest_free;
  while (id < hint && !usage_->lowest_free.compare_exchange_weak(hint, id)) {
  }
}

}  // namespace ebbtide
