// openEuler's generalised memory: one mapping that the host and an NPU share, whose pages the
// kernel moves to whichever touches them.
//
// Its pages cannot be remapped, only released. So a parked frame's contents stay *lodged* in the
// page that it left, which is released once the frame is reused or destroyed; and a frame is filled
// at a berth in ordinary memory, then copied into place. Dead pages are never touched, which would
// pull them off the NPU. Nothing is protected: a touch outside a pin goes unnoticed.
#pragma once

#include <unordered_map>
#include <vector>

#include "backend/accelerator/driver_library.hpp"
#include "backend/driver.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

class GmemBackend final : public Backend {
 public:
  static constexpr std::size_t kGranularity = 2 * kMiB;

  ~GmemBackend() override;
  // Empty if pages can really be released here; else why not.
  std::string probe();
  Status open(const MemoryPlan& plan);
  const DriverLibrary& library() const { return library_; }

  Range space() const override { return space_; }
  std::size_t page_size() const override { return page_size_; }

  Status create_frame(Frame& frame) override;
  void destroy_frame(Frame frame) override;
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame, Address) override { return {}; }
  Status protect(Frame, Address, Access) override { return {}; }
  Status vacate(Address) override { return {}; }
  bool lend_zeros(Address) override { return false; }
  Status hand_to_kernel(Range) override { return {Failure::kMapping, ENOTSUP}; }

  Status prepare(Frame frame, bool zeroed) override;
  std::byte* host_view(Frame) override { return nullptr; }
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override;

 private:
  std::byte* contents(Frame frame);
  // Needs the lock.
  Status drop_contents(Frame frame);

  DriverLibrary library_{"libgmem.so"};
  DriverLibrary::Function<unsigned long, std::size_t, void*> free_eagerly_{library_,
                                                                           "gmemFreeEager"};
  std::size_t page_size_ = 0;
  Range shared_;
  Range space_;
  Range berths_;
  std::vector<Frame> unused_frames_;

  Mutex lock_;                   // innermost
  std::vector<Address> places_;  // of each frame's contents: a page, its berth, or 0 for none
  std::unordered_map<Address, Frame> lodgers_;
};

}  // namespace ebbtide
