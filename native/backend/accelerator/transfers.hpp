// Blocking transfers between an accelerator and the host, and the page-locked memory they need.
//
// Each transfer under way has a lane: a stream of its own, so that it waits for no kernel and no
// other transfer, and a page-locked buffer for host memory that is not. Thread-safe; the lock is
// innermost.
#pragma once

#include <vector>

#include "backend/accelerator/accelerator.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

class Transfers {
 public:
  explicit Transfers(Accelerator& accelerator) : accelerator_(accelerator) {}
  Transfers(const Transfers&) = delete;
  Transfers& operator=(const Transfers&) = delete;
  ~Transfers();

  // Page-aligned.
  Status allocate_host(std::size_t size, std::byte*& memory);
  void free_host(std::byte* memory);

  Status upload(Address to, const std::byte* from, std::size_t size);
  Status download(std::byte* to, Address from, std::size_t size);
  Status zero(Range range);

 private:
  struct Lane {
    Accelerator::Stream stream = nullptr;
    Address staging = 0;
  };
  static constexpr std::size_t kStagingBytes = 2 * kMiB;

  template <class Work>  // Status(Lane&)
  Status on_a_lane(Work work);
  Status open(Lane& lane);
  Status copy(const Lane& lane, CopyKind kind, Address to, Address from, std::size_t size);
  bool is_page_locked(const std::byte* memory);

  Accelerator& accelerator_;
  Mutex lock_;
  std::vector<Lane> idle_lanes_;
  std::vector<Range> page_locked_;
};

}  // namespace ebbtide
