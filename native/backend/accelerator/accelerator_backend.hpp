// An accelerator's memory. A frame is one physical allocation, since none can be unmapped in part.
//
// Attached pages are always writable: a device has no faults to report a first write, so the
// engine trusts its pins. To be copied, a parked frame is mapped at a berth beyond the space, and
// stays mapped there if the driver allows two mappings.
#pragma once

#include "backend/accelerator/transfers.hpp"
#include "platform/mapped_array.hpp"

namespace ebbtide {

class AcceleratorBackend final : public Backend {
 public:
  AcceleratorBackend(Accelerator& accelerator, Transfers& transfers)
      : accelerator_(accelerator), transfers_(transfers) {}
  ~AcceleratorBackend() override;
  Status open(const MemoryPlan& plan);

  Range space() const override { return space_; }
  std::size_t page_size() const override { return page_size_; }

  Status create_frame(Frame& frame) override;
  void destroy_frame(Frame frame) override;
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame, Address page) override { return vacate(page); }
  Status protect(Frame, Address, Access) override { return {}; }
  Status vacate(Address page) override;
  bool lend_zeros(Address) override { return false; }
  Status hand_to_kernel(Range) override { return {Failure::kMapping, ENOTSUP}; }

  Status prepare(Frame frame, bool zeroed) override;
  std::byte* host_view(Frame) override { return nullptr; }
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override { return transfers_.zero(range); }

 private:
  struct FrameRecord {
    Accelerator::Physical memory;
    bool exists;
    bool berthed;
  };

  Range berth(Frame frame) const { return {space_.end() + (frame + 1UL) * page_size_, page_size_}; }
  bool& is_mapped(Address page) { return mapped_[(page - space_.start) / page_size_]; }
  Status enter_berth(Frame frame);
  Status leave_berth(Frame frame);

  Accelerator& accelerator_;
  Transfers& transfers_;
  std::size_t page_size_ = 0;
  Range reserved_;  // the space, a gap, then the berths
  Range space_;
  MappedArray<bool> mapped_;
  MappedArray<FrameRecord> frames_;
  std::vector<Frame> unused_frames_;
};

}  // namespace ebbtide
