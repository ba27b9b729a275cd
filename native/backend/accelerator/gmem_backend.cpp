#include "backend/accelerator/gmem_backend.hpp"

#include <cstring>

#include "platform/memory.hpp"

namespace ebbtide {
namespace {

// This is openEuler's MAP_PEER_SHARED. Other kernels ignore it.
constexpr int kPeerShared = 0x8000000;

Status map(std::size_t size, int flags, Range& range) {
  const long start = sys::map({0, size}, sys::kReadWrite, sys::kLazyZeros | flags);
  EBBTIDE_TRY(status_of(start, Failure::kMapping));
  range = {static_cast<Address>(start), size};
  return {};
}

void unmap(Range range) {
  if (!range.empty()) sys::unmap(bytes_at(range.start), range.size);
}

}  // namespace

GmemBackend::~GmemBackend() {
  unmap(shared_);
  unmap(parking_area_);
}

// The library loads even without the kernel's support, and some builds of it do nothing but return
// success. So this releases a trial page, and checks that its contents are gone.
std::string GmemBackend::probe() {
  constexpr std::uint64_t kMark = 0x6562627469646521;
  if (!library_.problem().empty()) return library_.problem();
  Range trial;
  if (!map(2 * kGranularity, kPeerShared, trial).ok()) {
    return "the kernel refuses the mapping that libgmem.so needs";
  }
  const Address page = round_up(trial.start, kGranularity);
  volatile auto& word = *reinterpret_cast<std::uint64_t*>(page);
  word = kMark;
  const Status freed = free_eagerly_(page, kGranularity, nullptr);
  const bool released = freed.ok() && word != kMark;
  unmap(trial);
  if (!freed.ok()) return library_.describe(freed) + ", so this kernel lacks gmem";
  return released ? "" : "gmemFreeEager in libgmem.so releases nothing";
}

Status GmemBackend::open(const MemoryPlan& plan) {
  if (plan.numa_node >= 0) return {Failure::kMapping, ENOTSUP};
  if (parking_area_.empty()) EBBTIDE_TRY(map(plan.max_frames * plan.page_size, 0, parking_area_));
  EBBTIDE_TRY(map(plan.space_bytes + plan.page_size, kPeerShared, shared_));
  open_space(plan, shared_);
  contents_at_.resize(plan.max_frames);
  return {};
}

void GmemBackend::destroy_frame(Frame frame) {
  const Locked locked(lock_);
  // If this fails, prepare() tries again when the frame's number is reused.
  static_cast<void>(drop_contents(frame));
  return_frame_number(frame);
}

Status GmemBackend::attach(Frame frame, Address page, Access) {
  const Locked locked(lock_);
  const Address location = contents_at_[frame];
  if (location == page) return {};
  if (location != 0) std::memcpy(bytes_at(page), bytes_at(location), page_size());
  EBBTIDE_TRY(drop_contents(frame));
  // Another frame may still have its contents in this page. They are of no use any more.
  if (frame_in_page_.contains(page)) contents_at_[frame_in_page_[page]] = 0;
  frame_in_page_[page] = frame;
  contents_at_[frame] = page;
  return {};
}

Status GmemBackend::prepare(Frame frame, bool zeroed) {
  {
    const Locked locked(lock_);
    EBBTIDE_TRY(drop_contents(frame));
  }
  if (zeroed) contents(frame);  // a parking address starts as zeros
  return {};
}

Status GmemBackend::copy_in(Frame frame, std::size_t offset, const std::byte* from,
                            std::size_t size) {
  std::memcpy(contents(frame) + offset, from, size);
  return {};
}

Status GmemBackend::copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) {
  std::memcpy(to, contents(frame) + offset, size);
  return {};
}

Status GmemBackend::clear(Range range) {
  std::memset(bytes_at(range.start), 0, range.size);
  return {};
}

std::byte* GmemBackend::contents(Frame frame) {
  const Locked locked(lock_);
  if (contents_at_[frame] == 0) contents_at_[frame] = parking_area_.start + frame * page_size();
  return bytes_at(contents_at_[frame]);
}

Status GmemBackend::drop_contents(Frame frame) {
  const Address location = contents_at_[frame];
  if (space().contains(location)) {
    EBBTIDE_TRY(free_eagerly_(location, page_size(), nullptr));
    frame_in_page_.erase(location);
  } else if (location != 0) {
    EBBTIDE_TRY(status_of(sys::advise({location, page_size()}, MADV_DONTNEED), Failure::kMapping));
  }
  contents_at_[frame] = 0;
  return {};
}

}  // namespace ebbtide
