// Small pages, for where large ones thrash. A column walk or a random gather uses a few bytes of
// each page that it reads. Such a page is *split* when it is evicted: it keeps its slot, and comes
// back one subpage at a time. A run through its subpages, a pin or a fork *joins* it again.
//
// Invariants: subpage frames pay for every resident subpage. A split page has a private slot.
//
// Every call needs the residency lock. Those that split, load, evict or join release it meanwhile.
#pragma once

#include "policy/policy.hpp"
#include "residency/frames.hpp"
#include "residency/io_signal.hpp"
#include "residency/subpage_table.hpp"
#include "storage/storage.hpp"

namespace ebbtide {

class Subpages {
 public:
  Subpages(const ResidencyConfig& config, Pages& pages, Policy& policy, Frames& frames,
           DiskTier& disk, IoSignal& io, Backend& backend)
      : config_(config),
        pages_(pages),
        policy_(policy),
        frames_(frames),
        disk_(disk),
        io_(io),
        backend_(backend) {}
  [[nodiscard]] bool open();
  const char* check();

  std::size_t resident() const { return resident_; }

  bool is_worth_splitting(const Page& page) const;
  // For a page that is parked, clean, and neither busy nor pinned. Its frame may become idle.
  void split_if_sparse(Page& page);
  // These three take split pages that are not busy to absent. drop() forgets what dirty subpages
  // held, and the others save it.
  Status join(Page& page);
  Status join_all();
  Status drop(Page& page);
  // Makes every subpage inaccessible. The next fault on a resident one opens it again.
  Status hide(Page& page);

  // The steps of a fault at `address`, in a split page that is not busy.
  bool is_resident(const Page& page, Address address);
  bool is_dirty(const Page& page, Address address);
  Status reopen(Page& page, Address address, Access access);
  // For an absent subpage. True if it continues a long run, or the disk cannot afford subpages.
  bool should_join_at(Page& page, Address address);
  bool has_room() const { return resident_ < limit(); }
  Status load(Page& page, Address address, Access access);

  // Making room. `progress` says whether a call achieved anything.
  bool may_take_frame() const;
  bool is_over_limit() const { return resident_ > limit(); }
  // Whether the I/O threads should evict subpages now, so that later faults find room.
  bool needs_write_behind();
  Status evict_oldest(bool& progress);
  // Whether subpages, rather than whole pages, should be the next to give up memory.
  bool should_yield() const;
  // One step towards releasing a subpage frame.
  Status shed(bool& progress);

 private:
  std::uint32_t index_at(Address address) const;
  Range range_of(const Page& page, std::size_t index) const;
  std::uint8_t run_before(Page& page, std::size_t index);
  Status evict(Page& page, std::uint32_t index);
  bool has_spare_frame() const;
  std::size_t capacity(std::size_t frames) const;
  std::size_t limit() const;
  std::size_t max_frames() const;

  const ResidencyConfig& config_;
  Pages& pages_;
  Policy& policy_;
  Frames& frames_;
  DiskTier& disk_;
  IoSignal& io_;
  Backend& backend_;
  SubpageTable table_;
  std::size_t max_resident_ = 0;
  std::size_t bytes_each_ = 1;  // with the backend's overhead
  std::size_t resident_ = 0;
  bool is_writing_behind_ = false;
};

}  // namespace ebbtide
