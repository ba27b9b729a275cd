// Which pages of an accelerator's space are mapped, and which devices can reach them.
//
// A driver's calls to set access and to unmap are slow, and may wait for the device. So while a
// batch is open they are put off, and then made once for each run of neighbouring pages.
//
// Every call is thread-safe. The lock comes after the residency lock, and is held in the driver.
#pragma once

#include <vector>

#include "backend/accelerator/accelerator.hpp"
#include "platform/mapped_array.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

class PageMappings {
 public:
  explicit PageMappings(Accelerator& accelerator) : accelerator_(accelerator) {}
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  Status map(Address page, Accelerator::Physical memory);
  // Does nothing to a page that is not mapped.
  Status unmap(Address page);
  void unmap_all();

  // Batches may overlap, and the end of each finishes the work of all. What fails is tried again
  // at the next end.
  void begin_batch();
  Status end_batch();
  // Memory is given back to the driver only once it has no mappings, so call this first.
  Status finish_unmapping();

  // Lets the device with that index reach every page, now and later.
  Status admit_peer(int index);

 private:
  enum class State : std::uint8_t { kUnmapped, kAwaitsAccess, kMapped, kAwaitsUnmapping };

  // These need the lock.
  State& state_of(Address page) { return states_[(page - space_.start) / page_size_]; }
  bool defers() const { return open_batches_ != 0 && accelerator_.can_batch(); }
  void defer(Address page, State state);
  Range run_from(Address page, State state);
  Status finish(State awaited);

  Accelerator& accelerator_;
  Range space_;
  std::size_t page_size_ = 0;

  Mutex lock_;  // guards the fields below
  MappedArray<State> states_;
  std::vector<Address> deferred_;  // every page that awaits something, and some that no longer do
  std::vector<int> peers_;
  std::size_t open_batches_ = 0;
};

}  // namespace ebbtide
