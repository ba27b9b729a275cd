#include "backend/host/host_backend.hpp"

#include <linux/mempolicy.h>
#include <sys/mman.h>
#include <sys/syscall.h>

#include <array>
#include <cstring>

namespace ebbtide {
namespace {

constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack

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

long reserve_at(Address start, std::size_t size) {
  const long got =
      sys::call(SYS_mmap, start, size, PROT_NONE, kAnonymous | MAP_FIXED_NOREPLACE, -1, 0);
  if (got < 0 || static_cast<Address>(got) == start) return got;
  sys::unmap(bytes_at(got), size);  // before Linux 4.17 the flag is only a hint
  return -EEXIST;
}

// The start of a new reservation of `claim` bytes that has `size` bytes to itself, or -errno.
long reserve(std::size_t size, std::size_t claim) {
  const std::size_t stride = round_up(size, kGiB);
  long result = -ENOMEM;
  for (const Range stretch : kStretches) {
    for (Address start = stretch.start; start + stride <= stretch.end(); start += stride) {
      result = reserve_at(start, claim);
      if (result >= 0) return result;
      if (result != -EEXIST) break;
    }
  }
  return result;
}

int protection_for(Access access) {
  if (access == Access::kNone) return PROT_NONE;
  return access == Access::kWrite ? PROT_READ | PROT_WRITE : PROT_READ;
}

Status mapping(long result) { return status_of(result, Failure::kMapping); }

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
  EBBTIDE_TRY(map_anonymous(berth(frame), PROT_READ | PROT_WRITE));
  if (const Status bound = bind({berth(frame), page_size()}); !bound.ok()) {
    plug(berth(frame));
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
  plug(berth(frame));
  frames_[frame].next_unused = first_unused_;
  first_unused_ = frame;
}

Status HostBackend::attach(Frame frame, Address page, Access access) {
  EBBTIDE_TRY(protect(frame, berth(frame), access));
  return move(berth(frame), page);
}

Status HostBackend::park(Frame frame, Address page) {
  if (frames_[frame].access == Access::kNone) EBBTIDE_TRY(protect(frame, page, Access::kRead));
  return move(page, berth(frame));
}

Status HostBackend::protect(Frame frame, Address page, Access access) {
  if (frames_[frame].access == access) return {};
  EBBTIDE_TRY(mapping(sys::call(SYS_mprotect, page, page_size(), protection_for(access))));
  frames_[frame].access = access;
  return {};
}

Status HostBackend::vacate(Address page) {
  if (!reserved_) return mapping(sys::call(SYS_munmap, page, page_size()));
  return vacate_piece({page, page_size()});
}

bool HostBackend::lend_zeros(Address page) { return map_anonymous(page, PROT_READ).ok(); }

Status HostBackend::hand_to_kernel(Range range) {
  return mapping(sys::call(SYS_mprotect, range.start, range.size, PROT_READ | PROT_WRITE));
}

Status HostBackend::prepare(Frame frame, bool zeroed) {
  EBBTIDE_TRY(protect(frame, berth(frame), Access::kWrite));
  // A frame is charged in full, so it must be there in full. Failing that, writing zeros does it.
  const bool untouched = std::exchange(frames_[frame].untouched, false);
  const bool write_zeros =
      untouched ? sys::call(SYS_madvise, berth(frame), page_size(), kPopulateWrite) < 0 : zeroed;
  return write_zeros ? clear({berth(frame), page_size()}) : Status{};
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
  const long start = sys::call(SYS_mmap, 0, kSpare * step, PROT_NONE, kAnonymous, -1, 0);
  if (start < 0) return;
  spare_mappings_ = {static_cast<Address>(start), kSpare * step};
  for (std::size_t index = 1; index < kSpare; index += 2) {
    sys::call(SYS_mprotect, start + index * step, step, PROT_READ);
  }
}

void HostBackend::release_spare_mappings() {
  const Range spare = std::exchange(spare_mappings_, {});
  if (!spare.empty()) sys::unmap(bytes_at(spare.start), spare.size);
}

Status HostBackend::create_piece(std::size_t size, std::byte*& staged) {
  const long start = sys::call(SYS_mmap, 0, size, PROT_READ | PROT_WRITE, kAnonymous, -1, 0);
  EBBTIDE_TRY(mapping(start));
  staged = bytes_at(start);
  const Status bound = bind({address_of(staged), size});
  if (!bound.ok()) destroy_piece(staged, size);
  return bound;
}

void HostBackend::destroy_piece(std::byte* staged, std::size_t size) { sys::unmap(staged, size); }

Status HostBackend::attach_piece(std::byte* staged, Range place, Access access) {
  if (access != Access::kWrite)
    EBBTIDE_TRY(protect_piece({address_of(staged), place.size}, access));
  return mapping(sys::call(SYS_mremap, staged, place.size, place.size,
                           MREMAP_MAYMOVE | MREMAP_FIXED, place.start));
}

Status HostBackend::protect_piece(Range place, Access access) {
  return mapping(sys::call(SYS_mprotect, place.start, place.size, protection_for(access)));
}

Status HostBackend::vacate_piece(Range place) {
  return mapping(
      sys::call(SYS_mmap, place.start, place.size, PROT_NONE, kAnonymous | MAP_FIXED, -1, 0));
}

// Not MREMAP_DONTUNMAP: it leaves a mapping and a commit charge behind at every page ever visited.
Status HostBackend::move(Address from, Address to) {
  EBBTIDE_TRY(mapping(
      sys::call(SYS_mremap, from, page_size(), page_size(), MREMAP_MAYMOVE | MREMAP_FIXED, to)));
  if (reserved_) plug(from);
  return {};
}

Status HostBackend::map_anonymous(Address page, int protection) {
  EBBTIDE_TRY(
      mapping(sys::call(SYS_mmap, page, page_size(), protection, kAnonymous | MAP_FIXED, -1, 0)));
  // A huge page is as many base pages as one of them holds table entries.
  const std::size_t huge_page = sys::page_size() * (sys::page_size() / sizeof(Address));
  if (huge_page <= page_size()) sys::call(SYS_madvise, page, page_size(), MADV_HUGEPAGE);
  return {};
}

Status HostBackend::bind(Range range) const {
  if (config_.numa_node < 0) return {};
  std::array<std::uint64_t, 16> nodes{};
  const auto node = static_cast<std::size_t>(config_.numa_node);
  if (node >= 64 * nodes.size()) return {Failure::kMapping, EINVAL};
  nodes[node / 64] = std::uint64_t{1} << (node % 64);
  return mapping(sys::call(SYS_mbind, range.start, range.size, MPOL_BIND, nodes.data(),
                           64 * nodes.size() + 1, 0));
}

// An open hole faults just as a plugged one does, so unmapping will do where mapping is refused.
void HostBackend::plug(Address page) {
  if (!vacate(page).ok()) sys::unmap(bytes_at(page), page_size());
}

}  // namespace ebbtide
