// Decides what gives up memory: spare frames, subpages, whole pages or fork-shared frames.
//
// Invariant: every call frees memory, waits for a bounded time, or fails.
//
// Every call needs the residency lock, and may release it.
#pragma once

#include "residency/full_disk.hpp"
#include "residency/io_signal.hpp"
#include "residency/subpage_saver.hpp"

namespace ebbtide {

class Reclaimer {
 public:
  Reclaimer(const ResidencyConfig& config, Pages& pages, Policy& policy, Frames& frames,
            ForkShares& shares, Subpages& subpages, SubpageRoom& room, SubpageSaver& saver,
            Evictor& evictor, IoSignal& io, Backend& backend, const DiskTier& disk,
            Account& account)
      : config_(config),
        pages_(pages),
        policy_(policy),
        frames_(frames),
        shares_(shares),
        subpages_(subpages),
        room_(room),
        saver_(saver),
        evictor_(evictor),
        io_(io),
        backend_(backend),
        account_(account),
        full_disk_(pages, frames, shares, evictor, disk, account) {}

  // For a busy page. Tries the cheapest first: a spare frame, a new one, then an evicted page's.
  Status obtain_frame(Frame& frame);
  // This one keeps the lock.
  std::optional<Frame> frame_without_waiting();
  // One step, after which the caller looks again.
  Status make_room_for_subpages();
  // Gives up frames until the budget has `frames` to spare, and all that are cheap to give up.
  void make_room_for_fork(std::int64_t frames);

  // Whether the I/O threads should evict now, so that later touches find a frame ready.
  bool needs_write_behind() const;
  bool needs_subpages_written() const {
    return saver_.needs_write_behind() || saver_.needs_sweep();
  }
  // One step of either.
  Status write_behind(bool& progress);

  // One step towards this process's part of the budget, and its limit on mappings.
  Status shed(bool& progress);
  // See Residency::rebalance().
  Status rebalance(bool waits);
  // If `failure` may be the kernel's limit on mappings, gives up a quarter of them. Returns whether
  // that freed any, so that the caller should try again. `attempts` starts at 0.
  bool recover_mappings(Status failure, int& attempts);
  std::size_t mapped_units() const { return frames_.mapped_units() + subpages_.mapped_units(); }
  bool has_too_many_mappings() const {
    return frames_.units_left() < static_cast<std::int64_t>(subpages_.mapped_units());
  }

 private:
  Page* choose_victim(bool is_urgent);
  std::optional<Frame> find_frame(int full_disk_rounds);
  bool relieve_full_disk(Status failure);
  Status shed_mapping(bool& progress);
  Status shed_own_frame(bool& progress);

  const ResidencyConfig& config_;
  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  ForkShares& shares_;
  Subpages& subpages_;
  SubpageRoom& room_;
  SubpageSaver& saver_;
  Evictor& evictor_;
  IoSignal& io_;
  Backend& backend_;
  Account& account_;
  FullDisk full_disk_;
  std::size_t threads_needing_frames_ = 0;  // threads in obtain_frame()
};

}  // namespace ebbtide
