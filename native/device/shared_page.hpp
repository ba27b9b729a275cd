// A page that holds parts of several adopted blocks: small ones, or the ends of a group's members.
//
// Each part behaves like a page of its own. It is loaded when it is wanted, and only the parts that
// were pinned for writing are copied back, so a neighbour's use never touches the caller's memory.
//
// Invariants: a dirty part is loaded, and its page is dirty. A pinned part is not unloaded.
//
// The page's lock is held during its transfers. It comes after the device's lock and before the
// driver's, and is never held together with the residency lock.
#pragma once

#include <map>

#include "backend/driver.hpp"
#include "residency/residency.hpp"

namespace ebbtide {

class SharedPage;

struct Part {
  Part(SharedPage& page, Range place, Range memory) : page(page), place(place), memory(memory) {}

  SharedPage& page;
  const Range place;   // within the page
  const Range memory;  // the caller's; shorter than `place` by the rounding and the padding
  // These change under the device's lock.
  std::atomic<std::uint32_t> pins{0};  // callers' and streams'
  std::uint32_t references = 0;
  // It has been pinned or prefetched since it was adopted or offloaded.
  std::atomic<bool> is_wanted{false};
  // These change under the page's lock.
  bool is_loaded = false;  // if the page has a frame, that holds the part's bytes
  std::atomic<bool> is_dirty{false};
};

class SharedPage final : public ScatteredMemory {
 public:
  SharedPage(Range range, Residency& residency, Driver& driver)
      : range_(range), residency_(residency), driver_(driver) {}

  Range range() const { return range_; }

  // These need the device's lock.
  void add(Range place, Range memory);
  void remove(const Part& part);
  bool empty() const { return parts_.empty(); }
  Part* part_at(Address address);
  Range room_after_parts() const;

  // These must be called without it.
  // Completes a pin that the residency engine has granted.
  Status open(Part& part, Access access);
  // Fails with kNoRoom if the part is dirty and pinned.
  Status write_back(Part& part);
  // Leaves a pinned part alone. The page itself is evicted with the last part that was wanted.
  Status offload(Part& part);
  // See Residency::set_dirty().
  Status set_dirty(Part& part, bool dirty);

  Status load(Frame frame) override;
  Status save(Frame frame) override;

 private:
  Status write_back_from_pinned_page(Part& part);
  bool is_loaded(const Part& part);
  std::size_t offset_of(const Part& part) const { return part.place.start - range_.start; }

  const Range range_;
  Residency& residency_;
  Driver& driver_;
  Mutex lock_;
  std::map<Address, Part> parts_;  // changing it takes both locks, and reading it either
};

}  // namespace ebbtide
