#include "backend/accelerator/accelerator_backend.hpp"

#include <cassert>

namespace ebbtide {

AcceleratorBackend::~AcceleratorBackend() {
  if (reserved_.empty()) return;
  mappings_.unmap_all();
  for (Frame frame = 0; frame != frames_.size(); ++frame) {
    if (frames_[frame].exists) destroy_frame(frame);
  }
  accelerator_.unreserve(reserved_);
}

Status AcceleratorBackend::open(const MemoryPlan& plan) {
  if (!frames_.grow(plan.max_frames)) return {Failure::kMapping, ENOMEM};
  // One extra page is the gap after the space, and another lets the space start on a page boundary.
  Range whole{0, plan.space_bytes + (plan.max_frames + 2) * plan.page_size};
  EBBTIDE_TRY(accelerator_.reserve(whole.size, whole.start));
  if (!mappings_.open({round_up(whole.start, plan.page_size), plan.space_bytes}, plan.page_size)) {
    accelerator_.unreserve(whole);
    return {Failure::kMapping, ENOMEM};
  }
  reserved_ = whole;
  open_space(plan, whole);
  return {};
}

Status AcceleratorBackend::create_frame(Frame& frame) {
  EBBTIDE_TRY(take_frame_number(frame));
  Accelerator::Physical memory = 0;
  const Status created = accelerator_.create(page_size(), memory);
  if (created.ok()) {
    frames_[frame] = {memory, true, false};
  } else {
    return_frame_number(frame);
  }
  return created;
}

void AcceleratorBackend::destroy_frame(Frame frame) {
  assert(frames_[frame].exists);
  static_cast<void>(mappings_.finish_unmapping());
  static_cast<void>(unmap_for_copies(frame));
  accelerator_.release(frames_[frame].memory);
  frames_[frame].exists = false;
  return_frame_number(frame);
}

// A device has no lent or fork-shared pages, so there is never an old mapping to replace.
Status AcceleratorBackend::attach(Frame frame, Address page, Access) {
  assert(frames_[frame].exists && space().contains(page));
  if (!accelerator_.can_alias()) EBBTIDE_TRY(unmap_for_copies(frame));
  return mappings_.map(page, frames_[frame].memory);
}

Status AcceleratorBackend::prepare(Frame frame, bool zeroed) {
  if (!zeroed) return {};
  EBBTIDE_TRY(map_for_copies(frame));
  return transfers_.zero({parking_address(frame), page_size()});
}

Status AcceleratorBackend::copy_in(Frame frame, std::size_t offset, const std::byte* from,
                                   std::size_t size) {
  EBBTIDE_TRY(map_for_copies(frame));
  return transfers_.upload(parking_address(frame) + offset, from, size);
}

Status AcceleratorBackend::copy_out(Frame frame, std::size_t offset, std::byte* to,
                                    std::size_t size) {
  EBBTIDE_TRY(map_for_copies(frame));
  return transfers_.download(to, parking_address(frame) + offset, size);
}

Status AcceleratorBackend::map_for_copies(Frame frame) {
  if (frames_[frame].is_mapped_for_copies) return {};
  const Range parking{parking_address(frame), page_size()};
  EBBTIDE_TRY(accelerator_.map_with_access(parking, frames_[frame].memory));
  frames_[frame].is_mapped_for_copies = true;
  return {};
}

Status AcceleratorBackend::unmap_for_copies(Frame frame) {
  if (!frames_[frame].is_mapped_for_copies) return {};
  EBBTIDE_TRY(accelerator_.unmap({parking_address(frame), page_size()}));
  frames_[frame].is_mapped_for_copies = false;
  return {};
}

}  // namespace ebbtide
