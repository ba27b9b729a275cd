// An accelerator's memory. A frame is one physical allocation, since none can be unmapped in part.
//
// To be copied, a parked frame is mapped at its own *parking address* beyond the space. It stays
// mapped there while it is attached, if the driver allows two mappings.
//
// There is no lock here. The residency lock guards the frames, and only one thread at a time
// transfers a given frame.
#pragma once

#include "backend/accelerator/page_mappings.hpp"
#include "backend/accelerator/pin_only_backend.hpp"
#include "backend/accelerator/transfers.hpp"
#include "platform/mapped_array.hpp"

namespace ebbtide {

class AcceleratorBackend final : public PinOnlyBackend {
 public:
  AcceleratorBackend(Accelerator& accelerator, Transfers& transfers)
      : accelerator_(accelerator), transfers_(transfers), mappings_(accelerator) {}
  ~AcceleratorBackend() override;
  Status open(const MemoryPlan& plan);
  // This needs no lock.
  Status admit_peer(int index) { return mappings_.admit_peer(index); }

  Status create_frame(Frame& frame) override;
  void destroy_frame(Frame frame) override;
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame, Address page) override { return vacate(page); }
  Status vacate(Address page) override { return mappings_.unmap(page); }
  void begin_batch() override { mappings_.begin_batch(); }
  Status end_batch() override { return mappings_.end_batch(); }
  bool moves_frames_slowly() const override { return true; }

  Status prepare(Frame frame, bool zeroed) override;
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override { return transfers_.zero(range); }

 private:
  struct FrameRecord {
    Accelerator::Physical memory;
    bool exists;
    bool is_mapped_for_copies;
  };

  Address parking_address(Frame frame) const { return space().end() + (frame + 1UL) * page_size(); }
  Status map_for_copies(Frame frame);
  Status unmap_for_copies(Frame frame);

  Accelerator& accelerator_;
  Transfers& transfers_;
  Range reserved_;  // the space, a gap, then the parking addresses
  PageMappings mappings_;
  MappedArray<FrameRecord> frames_;
};

}  // namespace ebbtide
