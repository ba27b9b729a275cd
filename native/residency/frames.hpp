// This process's frames, and how many it may have. It never evicts a page.
//
// Invariant: idle frames, pages' own frames and subpage frames add up to the process's row in the
// ledger. A *subpage frame* is one frame's worth of budget that is spent on subpages instead.
//
// Every call needs the residency lock.
#pragma once

#include "ledger/timing.hpp"
#include "pages/pages.hpp"
#include "residency/config.hpp"

namespace ebbtide {

class Frames {
 public:
  Frames(const ResidencyConfig& config, Pages& pages, Backend& backend, Account& account)
      : config_(config), pages_(pages), backend_(backend), account_(account) {}
  [[nodiscard]] bool open();
  const char* check() const;

  // These leave out fork-shared frames, which are charged to the job as a whole.
  std::size_t count() const { return account_.frames(); }
  std::size_t evictable() const { return count() - subpage_frames_ - pages_.size(Queue::kPinned); }
  std::size_t spare() const { return idle_count_ + pages_.size(Queue::kFree); }
  // How many more the process may have. It is negative if the process should give some up.
  std::int64_t allowance() const;

  // The codecs' workspaces take a few MiB that cannot be paged, which a crowd of small processes
  // has no room for.
  bool can_afford_codecs() const { return 2 * count() >= 3 * config_.floor; }

  std::size_t floor() const { return floor_; }
  // The floors of many processes would add up to more than the budget, so they shrink.
  void adjust_floor();
  // Tells the other processes what this one cannot give up. Call it when the pins change.
  void publish_fixed_frames() { account_.set_fixed(pages_.pinned_count() + floor_); }

  // An idle frame is parked, and belongs to no page.
  void keep_idle(Frame frame) { idle_[idle_count_++] = frame; }
  std::optional<Frame> take_idle();
  // Takes the frame of the page that was evicted longest ago.
  std::optional<Frame> take_ready();
  // If the budget has no room, this tells the other processes that a frame is wanted.
  std::optional<Frame> try_create();
  // Waits for room as wait_for_room() does, and then overdraws the budget if it must.
  Status force_create(Frame& frame);
  void destroy(Frame frame);

  // Releases the lock while the job is over its budget and other processes are giving up frames.
  // If they stop, the job stays over its budget and reports that, since waiting on would be a hang.
  void wait_for_room();
  bool is_job_shrinking(ProgressWatch& watch) const;

  std::size_t subpage_frames() const { return subpage_frames_; }
  void convert_to_subpage_frame(Frame frame);
  void force_subpage_frame();
  void release_subpage_frame();

  std::size_t fork_shared() const { return fork_shared_; }
  void convert_to_fork_shared();
  void convert_to_private();
  void destroy_fork_shared(Frame frame);

  // The kernel limits a process's mappings. Each frame, subpage and lent page of zeros is a
  // *mapped unit*, which can take one mapping and the hole beside it another. These counts leave
  // out subpages, because those give way to frames.
  static constexpr std::size_t kMappingsPerUnit = 2;
  std::size_t mapped_units() const;
  std::int64_t units_left() const;
  std::size_t max_units() const { return max_units_; }
  void limit_units(std::size_t max_units);

 private:
  Status create_charged(Frame& frame);

  const ResidencyConfig& config_;
  Pages& pages_;
  Backend& backend_;
  Account& account_;
  MappedArray<Frame> idle_;
  std::size_t idle_count_ = 0;
  std::size_t subpage_frames_ = 0;
  std::size_t fork_shared_ = 0;
  std::size_t floor_ = 0;
  std::size_t max_units_ = INT32_MAX;
  sys::Nanoseconds no_waits_until_ = 0;  // set after a wait for room that achieved nothing
};

}  // namespace ebbtide
