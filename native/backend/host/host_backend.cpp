#include "backend/host/host_backend.hpp"

#include <array>
#include <atomic>
#include <cstring>

#include "backend/host/mapping.hpp"
#include "platform/process.hpp"

namespace ebbtide {
namespace {

// A move leaves a hole for an instant, so the space must lie where the kernel places nothing:
// above other allocators' hints and the legacy layout, far below executables and the stack.
// The lower stretches serve kernels with 39 or 42 address bits.
#ifdef __SANITIZE_THREAD__
constexpr std::array kStretches{Range::between(64 * kGiB, 448 * kGiB)};
#else
constexpr std::array kStretches{Range::between(56 * kTiB, 80 * kTiB),
                                Range::between(1 * kTiB, 2 * kTiB),
                                Range::between(32 * kGiB, 256 * kGiB)};
#endif

// Finds room for `size` bytes, and reserves the first `claim` of them. Returns the start or -errno.
long reserve(std::size_t size, std::size_t claim) {
  const std::size_t stride = round_up(size, kGiB);
  long result = -ENOMEM;
  for (const Range stretch : kStretches) {
    for (Address start = stretch.start; start + stride <= stretch.end(); start += stride) {
      result = sys::reserve_exactly({start, claim});
      if (result >= 0) return result;
      if (result != -EEXIST) break;
    }
  }
  return result;
}

// gVisor has no shared page of zeros, so reading untouched memory takes as much as writing it. It
// shows by calling untouched memory resident.
bool reads_zeros_for_free() {
  static constinit std::atomic<bool> is_probed{false}, is_free{false};
  if (is_probed) return is_free;
  void* untouched = sys::map_private(sys::page_size());
  if (untouched == nullptr) return false;
  is_free = sys::absent_bytes({address_of(untouched), sys::page_size()}) != 0;
  is_probed = true;
  sys::unmap(untouched, sys::page_size());
  return is_free;
}

}  // namespace

HostBackend::~HostBackend() {
  release_spare_mappings();
  if (!whole_.empty()) sys::unmap(bytes_at(whole_.start), whole_.size);
}

Status HostBackend::open(const HostConfig& config) {
  config_ = config;
  if (!frames_.grow(config.max_frames)) return {Failure::kMapping, ENOMEM};
  const std::size_t size = config.space_bytes + (config.max_frames + 1) * config.page_size;
  long start = reserve(size, size);
  reserved_ = start >= 0;
  // Under `ulimit -v` the range goes unreserved: nothing else is placed there anyway.
  if (!reserved_ && config.may_go_unreserved) start = reserve(size, config.page_size);
  EBBTIDE_TRY(mapping(start));
  whole_ = {static_cast<Address>(start), size};
  space_ = {whole_.start, config.space_bytes};
  return {};
}

Status HostBackend::create_frame(Frame& frame) {
  frame = first_unused_ != kNoFrame ? first_unused_ : frames_ever_;
  if (frame == frames_.size()) return {Failure::kMapping, ENOMEM};
  EBBTIDE_TRY(map_anonymous(parking_address(frame), sys::kReadWrite));
  if (const Status bound = bind(range_at(parking_address(frame))); !bound.ok()) {
    reserve_hole(parking_address(frame));
    return bound;
  }
  if (frame == frames_ever_) {
    ++frames_ever_;
  } else {
    first_unused_ = frames_[frame].next_unused;
  }
  frames_[frame] = {kNoFrame, Access::kWrite, true};
  return {};
}

void HostBackend::destroy_frame(Frame frame) {
  reserve_hole(parking_address(frame));
  frames_[frame].next_unused = first_unused_;
  first_unused_ = frame;
}

Status HostBackend::attach(Frame frame, Address page, Access access) {
  EBBTIDE_TRY(protect(frame, parking_address(frame), access));
  return move(parking_address(frame), page);
}

Status HostBackend::park(Frame frame, Address page) {
  if (frames_[frame].access == Access::kNone) EBBTIDE_TRY(protect(frame, page, Access::kRead));
  return move(page, parking_address(frame));
}

Status HostBackend::protect(Frame frame, Address page, Access access) {
  if (frames_[frame].access == access) return {};
  EBBTIDE_TRY(protect_range(range_at(page), access));
  frames_[frame].access = access;
  return {};
}

Status HostBackend::vacate(Address page) {
  if (!reserved_) return mapping(sys::unmap(bytes_at(page), page_size()));
  return mapping(sys::map_zeros_over(range_at(page), PROT_NONE));
}

bool HostBackend::lend_zeros(Address page) {
  return reads_zeros_for_free() && map_anonymous(page, PROT_READ).ok();
}

Status HostBackend::hand_to_kernel(Range range) { return protect_range(range, Access::kWrite); }

Status HostBackend::prepare(Frame frame, bool zeroed) {
  if (is_cut(frame)) {
    EBBTIDE_TRY(map_anonymous(parking_address(frame), sys::kReadWrite));
    EBBTIDE_TRY(bind(range_at(parking_address(frame))));
    frames_[frame] = {kNoFrame, Access::kWrite, true};
  }
  EBBTIDE_TRY(protect(frame, parking_address(frame), Access::kWrite));
  // A frame is charged in full, so all its memory must exist. On older kernels a write does that.
  const bool untouched = std::exchange(frames_[frame].untouched, false);
  const bool write_zeros = untouched ? sys::populate(range_at(parking_address(frame))) < 0 : zeroed;
  return write_zeros ? clear(range_at(parking_address(frame))) : Status{};
}

Status HostBackend::copy_in(Frame frame, std::size_t offset, const std::byte* from,
                            std::size_t size) {
  std::memcpy(host_view(frame) + offset, from, size);
  return {};
}

Status HostBackend::copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) {
  std::memcpy(to, host_view(frame) + offset, size);
  return {};
}

Status HostBackend::clear(Range range) {
  std::memset(bytes_at(range.start), 0, range.size);
  return {};
}

// Neighbours with different protections do not merge, so each base page is a mapping.
void HostBackend::hold_spare_mappings() {
  constexpr std::size_t kSpare = 64;
  if (!spare_mappings_.empty()) return;
  const std::size_t step = sys::page_size();
  const long start = sys::map({0, kSpare * step}, PROT_NONE, sys::kLazyZeros);
  if (start < 0) return;
  spare_mappings_ = {static_cast<Address>(start), kSpare * step};
  for (std::size_t index = 1; index < kSpare; index += 2) {
    sys::protect({start + index * step, step}, PROT_READ);
  }
}

void HostBackend::release_spare_mappings() {
  const Range spare = std::exchange(spare_mappings_, {});
  if (!spare.empty()) sys::unmap(bytes_at(spare.start), spare.size);
}

void HostBackend::open_subpages(SubpageMethod best) {
  if (reserved_) subpages_.open(best, space_, page_size(), config_.numa_node);
}

Status HostBackend::open_for_subpages(Address page, SubpageBackend& method) {
  Status status = method.open_page(range_at(page));
  if (status.ok()) status = bind(range_at(page));
  if (!status.ok()) reserve_hole(page);
  return status;
}

Status HostBackend::move(Address from, Address to) {
  // A program that names a part of its memory with prctl() cuts the frame's mapping in two.
  EBBTIDE_TRY(mapping(sys::move_each(range_at(from), to)));
  if (reserved_) reserve_hole(from);
  return {};
}

Status HostBackend::map_anonymous(Address page, int protection) {
  EBBTIDE_TRY(mapping(sys::map_zeros_over(range_at(page), protection)));
  if (sys::huge_page_size() <= page_size()) sys::advise(range_at(page), MADV_HUGEPAGE);
  return {};
}

Status HostBackend::bind(Range range) const {
  return config_.numa_node < 0 ? Status{} : mapping(sys::bind_to_node(range, config_.numa_node));
}

// A touch of an unmapped hole faults too, so unmapping will do if the kernel refuses a mapping.
void HostBackend::reserve_hole(Address page) {
  if (!vacate(page).ok()) sys::unmap(bytes_at(page), page_size());
}

}  // namespace ebbtide
