// Memory that does not exist: transfers are only counted. The simulator runs the engine over it.
#pragma once

#include "backend/backend.hpp"

namespace ebbtide {

class CountingBackend final : public Backend {
 public:
  CountingBackend(Range space, std::size_t page_size) : space_(space), page_size_(page_size) {}

  Range space() const override { return space_; }
  std::size_t page_size() const override { return page_size_; }

  Status create_frame(Frame& frame) override {
    frame = 0;
    return {};
  }
  void destroy_frame(Frame) override {}
  Status attach(Frame, Address, Access) override { return {}; }
  Status park(Frame, Address) override { return {}; }
  Status protect(Frame, Address, Access) override { return {}; }
  Status vacate(Address) override { return {}; }
  bool lend_zeros(Address) override { return true; }
  Status hand_to_kernel(Range) override { return {}; }

  Status prepare(Frame, bool) override { return {}; }
  std::byte* host_view(Frame) override { return nullptr; }
  Status copy_in(Frame, std::size_t, const std::byte* from, std::size_t size) override {
    // From within the space it is a copy of a mapped file's page.
    if (!space_.contains(address_of(from))) read_bytes_ += size;
    return {};
  }
  Status copy_out(Frame, std::size_t, std::byte*, std::size_t size) override {
    written_bytes_ += size;
    return {};
  }
  Status clear(Range) override { return {}; }

  std::size_t read_bytes() const { return read_bytes_; }
  std::size_t written_bytes() const { return written_bytes_; }

 private:
  Range space_;
  std::size_t page_size_;
  std::size_t read_bytes_ = 0;
  std::size_t written_bytes_ = 0;
};

}  // namespace ebbtide
