// Moves subpages out of memory, and out of the compressed store.
//
// Subpages leave in the order of their arrival. One that came back soon after its last eviction
// gets a second chance, and more chances if that keeps happening.
//
// Invariant: no contents are lost, even if a call fails.
//
// Every call needs the residency lock, and may release it. `progress` says whether it did anything.
#pragma once

#include "residency/subpage_room.hpp"
#include "residency/subpage_transfer.hpp"
#include "storage/packing_choice.hpp"

namespace ebbtide {

class SubpageSaver {
 public:
  SubpageSaver(Pages& pages, DiskTier& disk, Subpages& subpages, SubpageRoom& room,
               BatchPool& batches, PackingChoice& packings)
      : pages_(pages),
        disk_(disk),
        subpages_(subpages),
        room_(room),
        batches_(batches),
        packings_(packings) {}

  // Saves one batch, from the store if that is over its share.
  Status make_room(bool& progress);
  // Whether the I/O threads should do that now, so that later misses find room.
  bool needs_write_behind() const;
  bool needs_sweep() const {
    return !is_spilling_ && (left_to_sweep_ != 0 || room_.is_sweep_due());
  }
  // One step in writing out the stored subpages of pages that have had no miss since the last
  // sweep.
  Status sweep(bool& progress);
  // One step towards releasing a subpage frame.
  Status shed(bool& progress);
  // One step towards fewer mappings.
  Status shed_mapping(bool& progress);
  // Writes out every split page, which becomes absent. No page may be busy.
  Status flush_all();

 private:
  struct Plan {
    Packing packing;
    bool is_trial;
    bool needs_copy;
  };
  using Plans = std::array<Plan, SubpageBatch::kMaxItems>;

  Status evict(bool& progress);
  void choose_victims(SubpageTransfer& transfer, SubpageBatch& batch);
  Plan plan_for(const SubpageBatch::Item& item, bool may_store);
  Status save_and_remove(SubpageTransfer& transfer, SubpageBatch& batch, Plans& plans,
                         PackingGoal goal, std::size_t& removed);
  Status spill(bool& progress);
  Status spill_from(Split split, bool& progress);
  std::optional<Split> choose_to_spill();
  Status write_out(SubpageTransfer& transfer, SubpageBatch& batch);
  Status flush(Page& page);

  Pages& pages_;
  DiskTier& disk_;
  Subpages& subpages_;
  SubpageRoom& room_;
  BatchPool& batches_;
  PackingChoice& packings_;
  std::size_t leaving_ = 0;  // subpages that are being evicted
  bool is_spilling_ = false;
  Split hand_ = 0;  // goes round the split pages
  Split left_to_sweep_ = 0;
};

}  // namespace ebbtide
