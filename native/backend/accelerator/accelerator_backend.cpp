#include "backend/accelerator/accelerator_backend.hpp"

namespace ebbtide {

AcceleratorBackend::~AcceleratorBackend() {
  if (reserved_.empty()) return;
  for (Address page = space_.start; page != space_.end(); page += page_size_) {
    static_cast<void>(vacate(page));
  }
  for (Frame frame = 0; frame != frames_.size(); ++frame) {
    if (frames_[frame].exists) destroy_frame(frame);
  }
  accelerator_.unreserve(reserved_);
}

Status AcceleratorBackend::open(const MemoryPlan& plan) {
  page_size_ = plan.page_size;
  if (!mapped_.grow(plan.space_bytes / page_size_) || !frames_.grow(plan.max_frames)) {
    return {Failure::kMapping, ENOMEM};
  }
  // One page is the gap, and one lets the space start on a page.
  Range whole{0, plan.space_bytes + (plan.max_frames + 2) * page_size_};
  EBBTIDE_TRY(accelerator_.reserve(whole.size, whole.start));
  reserved_ = whole;
  space_ = {round_up(whole.start, page_size_), plan.space_bytes};
  for (Frame frame = plan.max_frames; frame-- != 0;) unused_frames_.push_back(frame);
  return {};
}

Status AcceleratorBackend::create_frame(Frame& frame) {
  if (unused_frames_.empty()) return {Failure::kMapping, ENOMEM};
  Accelerator::Physical memory = 0;
  EBBTIDE_TRY(accelerator_.create(page_size_, memory));
  frame = unused_frames_.back();
  unused_frames_.pop_back();
  frames_[frame] = {memory, true, false};
  return {};
}

void AcceleratorBackend::destroy_frame(Frame frame) {
  static_cast<void>(leave_berth(frame));
  accelerator_.release(frames_[frame].memory);
  frames_[frame].exists = false;
  unused_frames_.push_back(frame);
}

// Nothing is lent or shared on a device, so no page has anything behind it to replace.
Status AcceleratorBackend::attach(Frame frame, Address page, Access) {
  if (!accelerator_.can_alias()) EBBTIDE_TRY(leave_berth(frame));
  EBBTIDE_TRY(accelerator_.map({page, page_size_}, frames_[frame].memory));
  is_mapped(page) = true;
  return {};
}

Status AcceleratorBackend::vacate(Address page) {
  if (!is_mapped(page)) return {};
  EBBTIDE_TRY(accelerator_.unmap({page, page_size_}));
  is_mapped(page) = false;
  return {};
}

Status AcceleratorBackend::prepare(Frame frame, bool zeroed) {
  if (!zeroed) return {};
  EBBTIDE_TRY(enter_berth(frame));
  return transfers_.zero(berth(frame));
}

Status AcceleratorBackend::copy_in(Frame frame, std::size_t offset, const std::byte* from,
                                   std::size_t size) {
  EBBTIDE_TRY(enter_berth(frame));
  return transfers_.upload(berth(frame).start + offset, from, size);
}

Status AcceleratorBackend::copy_out(Frame frame, std::size_t offset, std::byte* to,
                                    std::size_t size) {
  EBBTIDE_TRY(enter_berth(frame));
  return transfers_.download(to, berth(frame).start + offset, size);
}

Status AcceleratorBackend::enter_berth(Frame frame) {
  if (frames_[frame].berthed) return {};
  EBBTIDE_TRY(accelerator_.map(berth(frame), frames_[frame].memory));
  frames_[frame].berthed = true;
  return {};
}

Status AcceleratorBackend::leave_berth(Frame frame) {
  if (!frames_[frame].berthed) return {};
  EBBTIDE_TRY(accelerator_.unmap(berth(frame)));
  frames_[frame].berthed = false;
  return {};
}

}  // namespace ebbtide
