// Splits a page that is being evicted, for one of two reasons. Its use is scattered, so that it
// should come back in subpages. Or it compresses so well that it should stay in the store.
//
// Every call needs the residency lock, and may release it.
#pragma once

#include "residency/subpage_room.hpp"
#include "residency/subpage_transfer.hpp"
#include "storage/packing_choice.hpp"
#include "storage/storage.hpp"

namespace ebbtide {

class Splitter {
 public:
  Splitter(const ResidencyConfig& config, Pages& pages, Policy& policy, Storage& storage,
           Backend& backend, Subpages& subpages, SubpageRoom& room, BatchPool& batches,
           PackingChoice& packings)
      : config_(config),
        pages_(pages),
        policy_(policy),
        storage_(storage),
        backend_(backend),
        subpages_(subpages),
        room_(room),
        batches_(batches),
        packings_(packings) {}

  // For a parked page that is not busy. If it is not split, it stays parked but may have left its
  // queue, and the caller saves it whole.
  void split_if_due(Page& page);

 private:
  bool open_page(const Page& page);
  bool is_scattered(const Page& page);
  bool may_store_page() const;
  PackingGoal goal_for(bool is_scattered) const;
  bool fill_entry(Page& page, Split split, const Backing& slot, bool is_scattered);
  Packing choose_packing(SubpageBatch& batch, const std::byte* view, PackingGoal goal,
                         bool is_scattered);
  Status save_part(SubpageBatch& batch, Packing packing);

  const ResidencyConfig& config_;
  Pages& pages_;
  Policy& policy_;
  Storage& storage_;
  Backend& backend_;
  Subpages& subpages_;
  SubpageRoom& room_;
  BatchPool& batches_;
  PackingChoice& packings_;
  int refusals_ = 0;  // in a row, by the backend
  std::size_t evictions_ = 0;
  std::size_t untried_evictions_ = 0;  // to let pass before the next trial of a whole page
  std::size_t failed_trials_ = 0;
};

}  // namespace ebbtide
