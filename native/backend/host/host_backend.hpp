// Ordinary memory. Frames are anonymous huge pages, moved between addresses with mremap, which
// costs a hundredth of freeing one and faulting in another.
#pragma once

#include "backend/backend.hpp"
#include "platform/mapped_array.hpp"

namespace ebbtide {

struct HostConfig {
  std::size_t page_size = 2 * kMiB;
  std::size_t space_bytes = 0;
  std::size_t max_frames = 0;
  int numa_node = -1;              // negative: unbound
  bool may_go_unreserved = false;  // for at most one backend in a process
};

class HostBackend final : public Backend, private FineBackend {
 public:
  ~HostBackend() override;
  Status open(const HostConfig& config);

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
  std::byte* host_view(Frame frame) override { return bytes_at(berth(frame)); }
  Status copy_in(Frame frame, std::size_t offset, const std::byte* from, std::size_t size) override;
  Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) override;
  Status clear(Range range) override;

  void hold_spare_mappings() override;
  void release_spare_mappings() override;

  FineBackend* fine() override { return reserved_ ? this : nullptr; }

 private:
  Status create_piece(std::size_t size, std::byte*& staged) override;
  void destroy_piece(std::byte* staged, std::size_t size) override;
  Status attach_piece(std::byte* staged, Range place, Access access) override;
  Status protect_piece(Range place, Access access) override;
  Status vacate_piece(Range place) override;

  struct FrameRecord {
    Frame next_unused;
    Access access;
    bool untouched;
  };
  static constexpr Frame kNoFrame = UINT32_MAX;

  // Where a frame lies while parked.
  Address berth(Frame frame) const { return space_.end() + (frame + 1UL) * config_.page_size; }
  Status move(Address from, Address to);
  Status map_anonymous(Address page, int protection);
  Status bind(Range range) const;
  void plug(Address page);

  HostConfig config_;
  Range whole_;  // the space, a gap, then the berths
  Range space_;
  Range spare_mappings_;
  bool reserved_ = false;
  MappedArray<FrameRecord> frames_;
  Frame frames_ever_ = 0;
  Frame first_unused_ = kNoFrame;
};

}  // namespace ebbtide
