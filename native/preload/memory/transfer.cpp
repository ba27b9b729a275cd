#include "preload/memory/transfer.hpp"

#include <alloca.h>
#include <sys/socket.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "platform/files.hpp"
#include "preload/engine/engine.hpp"
#include "preload/engine/failures.hpp"
#include "preload/memory/pins.hpp"
#include "preload/memory/scratch.hpp"
#include "preload/support/finally.hpp"
#include "preload/support/guarded_copy.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {
namespace {

constexpr std::size_t kStreamWindow = 2 * kMiB;
// No smaller than a pipe's atomic write, and a multiple of any block size for direct I/O.
constexpr std::size_t kCopyWindow = 256 * kKiB;

Splitting splitting_for(const Transfer& transfer, std::size_t total) {
  if (transfer.splitting != Splitting::kByDescriptor) return transfer.splitting;
  if (total <= kCopyWindow) return Splitting::kMessage;
  const std::optional<sys::FileStatus> file = sys::file_status(transfer.descriptor);
  if (!file) return Splitting::kStream;
  if (S_ISREG(file->st_mode) || S_ISBLK(file->st_mode)) return Splitting::kFile;
  if (S_ISSOCK(file->st_mode) &&
      sys::socket_type(transfer.descriptor).value_or(SOCK_STREAM) != SOCK_STREAM) {
    return Splitting::kMessage;
  }
  const bool may_stop_early = transfer.direction == Direction::kIn && !transfer.wait_for_all;
  return may_stop_early ? Splitting::kStream : Splitting::kFullStream;
}

// Makes the calls of one transfer, each on a window of its buffers.
class Windows {
 public:
  Windows(const Transfer& transfer, WindowCall call, iovec* window, PinRequest* pins)
      : transfer_(transfer), call_(call), window_(window), pins_(pins) {}

  // Makes no call, and gives nothing, if too much would be pinned.
  std::optional<ssize_t> call_pinned(std::size_t done, std::size_t size) {
    const std::span<iovec> window = slice(transfer_.buffers, done, size, window_);
    const Access access = transfer_.direction == Direction::kIn ? Access::kWrite : Access::kRead;
    for (std::size_t index = 0; index < window.size(); ++index) {
      pins_[index] = {managed_part(window[index].iov_base, window[index].iov_len), access};
    }
    const std::span pins(pins_, window.size());
    const Status pinned = EngineCall()->pin(pins, max_transfer_pin_bytes());
    if (pinned.failure == Failure::kNoRoom) return std::nullopt;
    require(pinned);
    const Finally unpin([&, generation = engine().fork_generation] {
      if (generation == engine().fork_generation) EngineCall()->unpin(pins);
    });
    return call_.function(call_.context, window, done);
  }

  // `copy` has room for the window, or is null for a mapping of the transfer's own.
  ssize_t call_copied(std::size_t done, std::size_t size, std::byte* copy = nullptr) {
    if (copy == nullptr) {
      if (!copy_.grow(size)) return fail(ENOMEM);
      copy = copy_.data();
    }
    // With MSG_TRUNC, a stream reports bytes that it has dropped, and leaves the buffer as it was.
    const bool fills =
        transfer_.direction == Direction::kOut || transfer_.splitting == Splitting::kMessage;
    if (fills && !copy_window(Direction::kOut, done, size, copy)) return fail(EFAULT);
    const iovec whole{copy, size};
    const ssize_t moved = call_.function(call_.context, {&whole, 1}, done);
    if (transfer_.direction == Direction::kOut || moved <= 0) return moved;
    // With MSG_TRUNC a call reports more than it delivered.
    return copy_window(Direction::kIn, done, std::min<std::size_t>(moved, size), copy)
               ? moved
               : fail(EFAULT);
  }

  void mark_dirty_and_release() { copy_ = {}; }

 private:
  bool copy_window(Direction direction, std::size_t done, std::size_t size, std::byte* copy) {
    const bool is_in = direction == Direction::kIn;
    for (const iovec& part : slice(transfer_.buffers, done, size, window_)) {
      if (!guarded_copy(is_in ? part.iov_base : copy, is_in ? copy : part.iov_base, part.iov_len)) {
        return false;
      }
      copy += part.iov_len;
    }
    return true;
  }

  const Transfer& transfer_;
  WindowCall call_;
  iovec* window_;
  PinRequest* pins_;
  MappedArray<std::byte> copy_;
};

std::size_t window_size(Splitting splitting, std::size_t remaining) {
  if (splitting == Splitting::kMessage) return remaining;
  // Windows are as large as possible, because only a single write is atomic against other writers.
  const std::size_t half =
      std::max(round_down(max_transfer_pin_bytes() / 2, kCopyWindow), kCopyWindow);
  const bool is_stream = splitting == Splitting::kStream || splitting == Splitting::kFullStream;
  return std::min(remaining, is_stream ? std::min(half, kStreamWindow) : half);
}

}  // namespace

std::span<iovec> slice(std::span<const iovec> buffers, std::size_t skip, std::size_t size,
                       iovec* window) {
  std::size_t count = 0;
  for (const iovec& buffer : buffers) {
    const std::size_t skipped = std::min(skip, buffer.iov_len);
    const std::size_t taken = std::min(size, buffer.iov_len - skipped);
    if (taken != 0) window[count++] = {static_cast<std::byte*>(buffer.iov_base) + skipped, taken};
    skip -= skipped;
    size -= taken;
  }
  return {window, count};
}

bool involves_managed(std::span<const iovec> buffers) {
  if (!has_joined()) return false;
  return is_managed(buffers.data()) || std::ranges::any_of(buffers, [](const iovec& buffer) {
           return is_managed(buffer.iov_base);
         });
}

ssize_t run_transfer(const Transfer& transfer, WindowCall call) {
  const std::size_t count = transfer.buffers.size();
  auto* window = static_cast<iovec*>(alloca(count * sizeof(iovec)));
  auto* pins = static_cast<PinRequest*>(alloca(count * sizeof(PinRequest)));
  std::size_t total = 0;
  bool overflows = false;
  for (const iovec& buffer : transfer.buffers) {
    overflows |= __builtin_add_overflow(total, buffer.iov_len, &total);
  }
  if (total == 0 || total > SSIZE_MAX || overflows) {  // the kernel touches no buffer
    std::ranges::copy(transfer.buffers, window);
    return call.function(call.context, {window, count}, 0);
  }

  const int saved_errno = errno;
  const Splitting splitting = splitting_for(transfer, total);
  const bool single = splitting == Splitting::kMessage || splitting == Splitting::kRetained;
  Windows windows(transfer, call, window, pins);
  const Finally drop([&] { windows.mark_dirty_and_release(); });
  if (total <= Scratch::kSize && splitting != Splitting::kRetained) {
    Scratch scratch;
    return windows.call_copied(0, total, scratch.data());
  }
  std::size_t done = 0;
  while (true) {
    std::size_t size = window_size(splitting, total - done);
    std::optional<ssize_t> moved;
    if (splitting != Splitting::kRetained) moved = windows.call_pinned(done, size);
    if (!moved) {
      if (!single) size = std::min(size, kCopyWindow);
      moved = windows.call_copied(done, size);
    }
    if (*moved < 0) {
      if (done == 0) return -1;
      errno = saved_errno;  // the next call meets the error again
      break;
    }
    done += *moved;
    if (single || static_cast<std::size_t>(*moved) < size || done == total) break;
    if (splitting == Splitting::kStream && !sys::has_input(transfer.descriptor)) break;
  }
  return static_cast<ssize_t>(done);
}

}  // namespace ebbtide::preload
