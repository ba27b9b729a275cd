// The base of the backends whose memory reports no faults, so that only pins bring pages in.
//
// Attached pages are always writable, and the engine trusts each pin to say whether it writes. No
// page can be lent, and no frame can be the buffer of direct I/O. The residency lock guards the
// frame numbers.
#pragma once

#include <cerrno>
#include <vector>

#include "backend/driver.hpp"

namespace ebbtide {

class PinOnlyBackend : public Backend {
 public:
  Range space() const final { return space_; }
  std::size_t page_size() const final { return page_size_; }

  Status protect(Frame, Address, Access) final { return {}; }
  bool lend_zeros(Address) final { return false; }
  Status hand_to_kernel(Range) final { return {Failure::kMapping, ENOTSUP}; }
  std::byte* host_view(Frame) final { return nullptr; }

 protected:
  // The space starts on the first page boundary in `reserved`.
  void open_space(const MemoryPlan& plan, Range reserved) {
    page_size_ = plan.page_size;
    space_ = {round_up(reserved.start, page_size_), plan.space_bytes};
    for (Frame frame = plan.max_frames; frame-- != 0;) unused_frames_.push_back(frame);
  }

  Status take_frame_number(Frame& frame) {
    if (unused_frames_.empty()) return {Failure::kMapping, ENOMEM};
    frame = unused_frames_.back();
    unused_frames_.pop_back();
    return {};
  }
  void return_frame_number(Frame frame) { unused_frames_.push_back(frame); }

 private:
  std::size_t page_size_ = 0;
  Range space_;
  std::vector<Frame> unused_frames_;
};

}  // namespace ebbtide
