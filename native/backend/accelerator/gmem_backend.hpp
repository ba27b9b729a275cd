// openEuler's generalised memory: one mapping that the host and an NPU share. The kernel moves each
// page to whichever of them touches it.
//
// These pages cannot be remapped, only released. So when a frame is parked, its contents stay in
// the page that it left, and that page is released once the frame is reused or destroyed. A frame
// is filled at its *parking address* in ordinary memory, and then copied into place. Free pages are
// never touched, since that would pull them off the NPU. Nothing is protected, so a touch outside a
// pin goes unnoticed.
//
// The lock is innermost, and guards the records of where each frame's contents are.
#pragma once

#include <unordered_map>
#include <vector>

#include "backend/accelerator/driver_library.hpp"
#include "backend/accelerator/pin_only_backend.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

class GmemBackend final : public PinOnlyBackend {
 public:
  static constexpr std::size_t kGranularity = 2 * kMiB;

  ~GmemBackend() override;
  // Returns an empty string if pages can really be released here, and otherwise why not.
  std::string probe();
  Status open(const MemoryPlan& plan);
  const DriverLibrary& library() const { return library_; }

  Status create_frame(Frame& frame) override { return take_frame_number(frame); }
  void destroy_frame(Frame frame) override;
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame, Address) override { return {}; }
  Status vacate(Address) override { return {}; }

  Status prepare(Frame frame, bool zeroed) override;
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override;

 private:
  std::byte* contents(Frame frame);
  // This needs the lock.
  Status drop_contents(Frame frame);

  DriverLibrary library_{"libgmem.so"};
  DriverLibrary::Function<unsigned long, std::size_t, void*> free_eagerly_{library_,
                                                                           "gmemFreeEager"};
  Range shared_;
  Range parking_area_;

  Mutex lock_;
  // For each frame, where its contents are: in a page, at its parking address, or 0 for nowhere.
  std::vector<Address> contents_at_;
  // The reverse, for the contents that are in a page.
  std::unordered_map<Address, Frame> frame_in_page_;
};

}  // namespace ebbtide
