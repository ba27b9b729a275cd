// Ordinary memory. Frames are anonymous huge pages, moved between addresses with mremap, which
// costs a hundredth of freeing one and faulting in another.
#pragma once

#include "backend/backend.hpp"
#include "backend/host/host_subpages.hpp"
#include "platform/mapped_array.hpp"

namespace ebbtide {

struct HostConfig {
  std::size_t page_size = 2 * kMiB;
  std::size_t space_bytes = 0;
  std::size_t max_frames = 0;
  int numa_node = -1;              // negative for no binding
  bool may_go_unreserved = false;  // under `ulimit -v`; for at most one backend in a process
};

class HostBackend final : public Backend {
 public:
  ~HostBackend() override;
  Status open(const HostConfig& config);
  // For an owner that may split pages.
  void open_subpages(SubpageMethod best);
  HostSubpages& subpages() { return subpages_; }

  Range space() const override { return space_; }
  std::size_t page_size() const override { return config_.page_size; }

  Status create_frame(Frame& frame) override;
  void destroy_frame(Frame frame) override;
  Status attach(Frame frame, Address page, Access access) override;
  Status park(Frame frame, Address page) override;
  Status protect(Frame frame, Address page, Access access) override;
  Status vacate(Address page) override;
  bool lend_zeros(Address page) override;
  Status hand_to_kernel(Range range) override;

  Status prepare(Frame frame, bool zeroed) override;
  std::byte* host_view(Frame frame) override { return bytes_at(parking_address(frame)); }
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override;

  // A frame is *cut* once the owner has moved or protected parts of it. From then on only the owner
  // may attach, protect or park it, until prepare() replaces its memory with a huge page again.
  void mark_cut(Frame frame) { frames_[frame].is_cut = true; }
  bool is_cut(Frame frame) const { return frames_[frame].is_cut; }

  void hold_spare_mappings() override;
  void release_spare_mappings() override;

  SubpageBackend* start_subpages() override { return reserved_ ? &subpages_.start() : nullptr; }
  Status open_for_subpages(Address page, SubpageBackend& method) override;
  void after_fork_in_child() override { subpages_.reopen_in_child(); }

 private:
  struct FrameRecord {
    Frame next_unused;
    Access access;
    bool untouched;
    bool is_cut = false;
  };
  static constexpr Frame kNoFrame = UINT32_MAX;

  Range range_at(Address page) const { return {page, config_.page_size}; }
  Address parking_address(Frame frame) const {
    return space_.end() + (frame + 1UL) * config_.page_size;
  }
  Status move(Address from, Address to);
  Status map_anonymous(Address page, int protection);
  Status bind(Range range) const;
  void reserve_hole(Address page);

  HostConfig config_;
  Range whole_;  // the space, a gap, then the parked frames
  Range space_;
  Range spare_mappings_;
  bool reserved_ = false;
  HostSubpages subpages_;
  MappedArray<FrameRecord> frames_;
  Frame frames_ever_ = 0;
  Frame first_unused_ = kNoFrame;
};

}  // namespace ebbtide
