// The kernel's own asynchronous I/O, which starts many transfers with one call. It needs no thread
// and no descriptor, and containers allow it where they refuse io_uring.
#pragma once

#include <linux/aio_abi.h>

#include <array>
#include <span>

#include "platform/descriptor.hpp"

namespace ebbtide {

// Signal-safe. One thread at a time uses an instance.
class AsyncIo {
 public:
  struct Transfer {
    std::byte* bytes;
    std::size_t size;
    std::int64_t position;
    bool is_done;
  };

  // The machine limits the sum of these over all its processes.
  void set_capacity(std::size_t transfers) { capacity_ = transfers; }

  AsyncIo() = default;
  AsyncIo(const AsyncIo&) = delete;
  AsyncIo& operator=(const AsyncIo&) = delete;
  ~AsyncIo();
  static bool is_supported();

  // Returns once none is under way. Those that are not done have failed, come up short or never
  // started, and the caller makes them in the ordinary way.
  void run(Descriptor& file, bool writes, std::span<Transfer> transfers);
  // Keeps a file that never becomes readable open, whatever happens to its descriptors, until this
  // is destroyed or the process ends. The instance is of no other use afterwards.
  [[nodiscard]] bool hold_open(Descriptor& file);
  // In the child of a fork, which does not inherit the kernel's side.
  void forget() { context_ = 0; }

 private:
  bool open();

  std::size_t capacity_ = 1;
  aio_context_t context_ = 0;
  bool is_refused_ = false;
};

}  // namespace ebbtide
