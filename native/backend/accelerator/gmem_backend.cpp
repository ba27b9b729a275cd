#include "backend/accelerator/gmem_backend.hpp"

#include <sys/mman.h>
#include <sys/syscall.h>

#include <cstring>

#include "platform/memory.hpp"

namespace ebbtide {
namespace {

// MAP_PEER_SHARED. Other kernels ignore it.
constexpr int kPeerShared = 0x8000000;

Status map(std::size_t size, int flags, Range& range) {
  const long start = sys::call(SYS_mmap, 0, size, PROT_READ | PROT_WRITE,
                               MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | flags, -1, 0);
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
  unmap(berths_);
}

// The library loads without the kernel's support, and some builds of it only return success.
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
  page_size_ = plan.page_size;
  if (berths_.empty()) EBBTIDE_TRY(map(plan.max_frames * page_size_, 0, berths_));
  EBBTIDE_TRY(map(plan.space_bytes + page_size_, kPeerShared, shared_));
  space_ = {round_up(shared_.start, page_size_), plan.space_bytes};
  places_.resize(plan.max_frames);
  for (Frame frame = plan.max_frames; frame-- != 0;) unused_frames_.push_back(frame);
  return {};
}

Status GmemBackend::create_frame(Frame& frame) {
  if (unused_frames_.empty()) return {Failure::kMapping, ENOMEM};
  frame = unused_frames_.back();
  unused_frames_.pop_back();
  return {};
}

void GmemBackend::destroy_frame(Frame frame) {
  const Locked locked(lock_);
  static_cast<void>(drop_contents(frame));  // or prepare() will, when the number is used again
  unused_frames_.push_back(frame);
}

Status GmemBackend::attach(Frame frame, Address page, Access) {
  const Locked locked(lock_);
  const Address place = places_[frame];
  if (place == page) return {};
  if (place != 0) std::memcpy(bytes_at(page), bytes_at(place), page_size_);
  EBBTIDE_TRY(drop_contents(frame));
  // A frame that is still lodged there no longer belongs to the page, and holds nothing of use.
  if (lodgers_.contains(page)) places_[lodgers_[page]] = 0;
  lodgers_[page] = frame;
  places_[frame] = page;
  return {};
}

Status GmemBackend::prepare(Frame frame, bool zeroed) {
  {
    const Locked locked(lock_);
    EBBTIDE_TRY(drop_contents(frame));
  }
  if (zeroed) contents(frame);  // a berth starts as zeros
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
  if (places_[frame] == 0) places_[frame] = berths_.start + frame * page_size_;
  return bytes_at(places_[frame]);
}

Status GmemBackend::drop_contents(Frame frame) {
  const Address place = places_[frame];
  if (space_.contains(place)) {
    EBBTIDE_TRY(free_eagerly_(place, page_size_, nullptr));
    lodgers_.erase(place);
  } else if (place != 0) {
    EBBTIDE_TRY(
        status_of(sys::call(SYS_madvise, place, page_size_, MADV_DONTNEED), Failure::kMapping));
  }
  places_[frame] = 0;
  return {};
}

}  // namespace ebbtide
