// The kernel limits a process's mappings, and the program has the first claim on them. Each frame,
// piece and loan of zeros is a *unit*, which can take one mapping, and the hole beside it another.
#include "residency/residency.hpp"

namespace ebbtide {
namespace {

constexpr std::size_t kMappingsPerUnit = 2;

}  // namespace

std::size_t Residency::mappings() {
  const Locked locked(lock_);
  return kMappingsPerUnit * mapped_units();
}

void Residency::limit_mappings(std::size_t most) {
  const Locked locked(lock_);
  max_units_ = std::max(most / kMappingsPerUnit, 2 * config_.floor);
  backend_.hold_spare_mappings();
  if (units_left() < 0) wake_io_thread();
}

bool Residency::give_up_mappings() {
  const Locked locked(lock_);
  return retreat_from({Failure::kMapping, ENOMEM});
}

std::size_t Residency::mapped_units() const {
  return frames() - credits_ + frozen_pages_ + resident_pieces_ + table_.size(Queue::kLentZeros);
}

std::int64_t Residency::units_left() const {
  return static_cast<std::int64_t>(max_units_ + pinned_pages_) -
         static_cast<std::int64_t>(mapped_units());
}

// One step, cheapest first. Whole frames go only if they alone are too many, which leeway() says.
Status Residency::shed_unit(bool& progress) {
  if (Page* loan = table_.oldest(Queue::kLentZeros);
      loan != nullptr && loan->pins == 0 && table_.size(Queue::kLentZeros) > max_units_ / 4) {
    progress = true;
    return withdraw_loan(*loan);
  }
  return resident_pieces_ > piece_limit() ? evict_oldest_piece(progress) : Status{};
}

// If the failure may be a lack of mappings, gives up a quarter of them, and says whether that did
// free any. Releases the lock.
bool Residency::retreat_from(Status failure) {
  if (failure.failure != Failure::kMapping || failure.error != ENOMEM || !config_.serves_faults) {
    return false;
  }
  const std::size_t before = mapped_units();
  max_units_ = std::max(std::min(max_units_, before - before / 4), 2 * config_.floor);
  backend_.release_spare_mappings();
  for (bool progress = true; progress && units_left() < 0;) {
    wait_at_fork();
    progress = false;
    if (!shed(progress).ok()) break;
  }
  if (mapped_units() >= before) return false;
  backend_.hold_spare_mappings();
  return true;
}

}  // namespace ebbtide
