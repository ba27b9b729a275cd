// Bulk transfers between managed memory and the kernel, of any size, on any budget.
//
// The buffers are split into windows, one call each, wherever the other end cannot tell. A window
// is pinned if that stays within max_transfer_pin_bytes(), and otherwise goes through a copy. So
// calls that block hold little memory, however many there are. A small transfer is always copied,
// which costs less than a pin. All of this is signal-safe.
#pragma once

#include <sys/types.h>
#include <sys/uio.h>

#include <span>

#include "preload/engine/arena.hpp"

namespace ebbtide::preload {

enum class Direction : std::uint8_t { kIn, kOut };

// How a transfer may be split into calls.
enum class Splitting : std::uint8_t {
  kByDescriptor,  // as one of the others, by what the descriptor is
  kFile,          // goes on until a call comes up short
  kStream,        // the same, but it may block; reading goes on only while more is waiting
  kFullStream,    // a stream whose reader waits for all of it
  kMessage,       // one call
  kRetained,      // one window, which the kernel still holds after the call
};

struct Transfer {
  int descriptor;
  Direction direction;
  std::span<const iovec> buffers;
  Splitting splitting = Splitting::kByDescriptor;
  bool wait_for_all = false;
};

// Makes one call for a window, `done` bytes into the transfer. Returns as read() does.
struct WindowCall {
  ssize_t (*function)(const void* context, std::span<const iovec> window, std::size_t done);
  const void* context;
};

ssize_t run_transfer(const Transfer& transfer, WindowCall call);

// The buffers of a vectored call; none if the kernel will refuse them anyway.
inline std::span<const iovec> buffers_of(const iovec* buffers, long count) {
  if (buffers == nullptr || count < 0 || count > UIO_MAXIOV) return {};
  return {buffers, static_cast<std::size_t>(count)};
}

// Fills `window` with the `size` bytes of the buffers that follow the first `skip`.
std::span<iovec> slice(std::span<const iovec> buffers, std::size_t skip, std::size_t size,
                       iovec* window);

bool involves_managed(std::span<const iovec> buffers);

template <class Call>
ssize_t transfer_vector(const Transfer& transfer, const Call& call) {
  const auto function = [](const void* context, std::span<const iovec> window,
                           std::size_t done) -> ssize_t {
    return (*static_cast<const Call*>(context))(window, done);
  };
  return run_transfer(transfer, {function, &call});
}

// For one buffer: `call` takes its start, its size and the bytes done.
template <class Call>
ssize_t transfer_buffer(int descriptor, Direction direction, const void* start, std::size_t size,
                        const Call& call, Splitting splitting = Splitting::kByDescriptor,
                        bool wait_for_all = false) {
  const iovec buffer{const_cast<void*>(start), size};
  if (!is_managed(start)) [[likely]] {
    return call(buffer.iov_base, size, 0);
  }
  return transfer_vector({descriptor, direction, {&buffer, 1}, splitting, wait_for_all},
                         [&](std::span<const iovec> window, std::size_t done) {
                           return call(window[0].iov_base, window[0].iov_len, done);
                         });
}

}  // namespace ebbtide::preload
