// Blocking transfers between an accelerator and the host, and the page-locked memory they need.
//
// Each transfer under way has a *channel* to itself. That is a stream, so that it waits for no
// kernel and no other transfer, and a staging buffer for host memory that is not page-locked. Every
// call is thread-safe, and the lock is innermost.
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

  // The memory is page-locked and page-aligned.
  Status allocate_host(std::size_t size, std::byte*& memory);
  void free_host(std::byte* memory);

  Status upload(Address to, const std::byte* from, std::size_t size);
  Status download(std::byte* to, Address from, std::size_t size);
  Status zero(Range range);

 private:
  struct Channel {
    Accelerator::Stream stream = nullptr;
    Address staging = 0;
  };
  static constexpr std::size_t kStagingBytes = 2 * kMiB;

  template <class Work>  // Status(const Channel&)
  Status with_channel(Work work);
  Status open(Channel& channel);
  Status copy(const Channel& channel, CopyKind kind, Address to, Address from, std::size_t size);
  bool is_page_locked(const std::byte* memory);

  Accelerator& accelerator_;
  Mutex lock_;
  std::vector<Channel> idle_channels_;
  std::vector<Range> page_locked_;
};

}  // namespace ebbtide
