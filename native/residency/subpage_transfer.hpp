// The claim on a batch of subpages, for while one thread moves them with the lock released.
//
// Every call needs the residency lock.
#pragma once

#include "residency/subpages.hpp"

namespace ebbtide {

// Batches take memory from the budget once they are used. So a few are large, and the rest let many
// threads read a little at the same time.
class BatchPool {
 public:
  BatchPool(Pages& pages, DiskTier& disk, Subpages& subpages)
      : pages_(pages), disk_(disk), subpages_(subpages) {}
  // Call it before the first split.
  [[nodiscard]] bool open();
  void forget_transfers();

  std::size_t large_capacity() const { return batches_[0].capacity(); }
  // Null if all are in use. A batch that is too small is returned only if no other is free.
  SubpageBatch* take(std::size_t wanted);
  // It leaves one large batch for misses.
  SubpageBatch* take_for_saving();
  // For a thread that has made a page busy. It releases the lock while it waits.
  SubpageBatch& wait_for_large();
  void give_back(SubpageBatch& batch);

 private:
  static constexpr std::size_t kLarge = 4, kAll = 16;
  SubpageBatch* take_among(std::size_t first, std::size_t end);

  Pages& pages_;
  DiskTier& disk_;
  Subpages& subpages_;
  std::array<SubpageBatch, kAll> batches_;
  std::array<bool, kAll> is_taken_{};
};

class SubpageTransfer {
 public:
  // With `shares_pages`, the pages of the subpages are made busy in a way that other transfers can
  // share. Otherwise the caller has made the page busy.
  SubpageTransfer(BatchPool& pool, SubpageBatch& batch, Pages& pages, Subpages& subpages,
                  bool shares_pages)
      : pool_(pool),
        batch_(batch),
        pages_(pages),
        subpages_(subpages),
        shares_pages_(shares_pages) {
    batch.place_plain_bytes(nullptr);
  }
  SubpageTransfer(const SubpageTransfer&) = delete;
  SubpageTransfer& operator=(const SubpageTransfer&) = delete;
  ~SubpageTransfer() {
    clear();
    pool_.give_back(batch_);
  }

  // The item says where the subpage is, and has a copy of what the store holds for it.
  SubpageBatch::Item& add(SubpageId id, const Backing& slot);
  SubpageBatch::Item& add(SubpageId id) { return add(id, subpages_.page_of(id).backing); }
  void clear();

  // These two need no lock. The first seals the items that are in memory, and copies them.
  Status copy_resident();
  // Takes the items out of memory. `removed` counts those, from the first, that have left.
  Status remove_all(std::size_t& removed);
  Range range_of(std::span<const SubpageBatch::Item> run) const {
    return subpages_.range_of(run[0].id, run.size());
  }

 private:
  BatchPool& pool_;
  SubpageBatch& batch_;
  Pages& pages_;
  Subpages& subpages_;
  bool shares_pages_;
};

}  // namespace ebbtide
