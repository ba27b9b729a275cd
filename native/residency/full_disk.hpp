// Going on when the disk is full.
//
// Admission counts on memory and disk together, so it is right only if no page is in both. A clean
// page is in both, and only the process that has its frame can change that. So a process that finds
// the disk full asks every process to drop its duplicates, and waits until they have answered.
//
// Every call needs the residency lock.
#pragma once

#include "residency/evictor.hpp"

namespace ebbtide {

class FullDisk {
 public:
  FullDisk(Pages& pages, Frames& frames, ForkShares& shares, Evictor& evictor, const DiskTier& disk,
           Account& account)
      : pages_(pages),
        frames_(frames),
        shares_(shares),
        evictor_(evictor),
        disk_(disk),
        account_(account) {}

  static bool explains(Status failure);
  // Releases the lock while it waits.
  void ask_all_processes();
  // Answers the latest request, if that is new. It makes no transfer, so it keeps the lock.
  void answer();
  bool has_subpages_to_give_up() const {
    return frames_.subpage_frames() != 0 && disk_.is_nearly_full();
  }

 private:
  Pages& pages_;
  Frames& frames_;
  ForkShares& shares_;
  Evictor& evictor_;
  const DiskTier& disk_;
  Account& account_;
};

}  // namespace ebbtide
