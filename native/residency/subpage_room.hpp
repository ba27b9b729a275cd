// How much memory the subpages and the compressed store have, and how much they should have.
//
// Invariant: subpage frames pay for every resident subpage, and for the store.
//
// Every call needs the residency lock, and none releases it. Counts are of subpages.
#pragma once

#include "policy/policy.hpp"
#include "residency/frames.hpp"
#include "residency/subpages.hpp"

namespace ebbtide {

class SubpageRoom {
 public:
  SubpageRoom(const ResidencyConfig& config, Pages& pages, Policy& policy, Frames& frames,
              DiskTier& disk, Subpages& subpages, Account& account)
      : config_(config),
        pages_(pages),
        policy_(policy),
        frames_(frames),
        disk_(disk),
        subpages_(subpages),
        account_(account) {}
  const char* check() const { return spare_bytes() >= 0 ? nullptr : "a subpage is not paid for"; }

  // How many more may be loaded now.
  std::size_t free() const;
  // How many may come to be in memory at once.
  std::size_t capacity() const;
  // How many should be free, so that a miss need not wait for an eviction.
  std::size_t reserve() const;
  bool has_too_many_mappings() const;
  bool may_split_another() const;

  bool may_take_frame() const;
  // For the frame of a page that has just been split. It is kept if the store needs it.
  void take_or_leave(Frame frame);
  // Whether subpages, rather than whole pages, should be the next to give up memory.
  bool should_yield() const;
  // Returns whether one was spare.
  bool release_frame();
  // Releases those beyond the reserve.
  void release_surplus();

  // Whether the store may take anything at all.
  bool may_store() const;
  // How far the store is below its share. It is negative if the store is over it.
  std::int64_t store_bytes_left() const;
  StoreUse store_use() const;
  // Whether the store's idle contents should now go to the disk.
  bool is_sweep_due() const;
  void begin_sweep() {
    policy_.store_rent.start_anew(account_.ledger().totals().stall_nanoseconds);
  }

 private:
  std::size_t bytes_each() const { return subpages_.size() + subpages_.traits().overhead_bytes; }
  std::int64_t spare_bytes() const;
  bool has_surplus() const;
  std::size_t max_by_mappings() const;
  std::size_t max_frames() const;
  bool holds_too_many_frames() const { return frames_.subpage_frames() > max_frames() + 1; }
  bool is_idler_than_pages(std::size_t factor) const;

  const ResidencyConfig& config_;
  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  DiskTier& disk_;
  Subpages& subpages_;
  Account& account_;
};

}  // namespace ebbtide
