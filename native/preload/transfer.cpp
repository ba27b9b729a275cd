#include "preload/transfer.hpp"

#include <alloca.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <algorithm>
#include <climits>
#include <cstring>

#include "preload/finally.hpp"
#include "preload/fork.hpp"
#include "preload/hook.hpp"
#include "preload/pins.hpp"
#include "preload/report.hpp"

namespace ebbtide::preload {
namespace {

constexpr std::size_t kStreamWindow = 2 * kMiB;
// No smaller than a pipe's atomic write, and a multiple of any block size for direct I/O.
constexpr std::size_t kCopyWindow = 256 * kKiB;

Cutting cutting_for(const Transfer& transfer, std::size_t total) {
  if (transfer.cutting != Cutting::kByDescriptor) return transfer.cutting;
  if (total <= kCopyWindow) return Cutting::kMessage;
  struct stat found{};
  if (sys::call(SYS_fstat, transfer.descriptor, &found) < 0) return Cutting::kStream;
  if (S_ISREG(found.st_mode) || S_ISBLK(found.st_mode)) return Cutting::kFile;
  int type = SOCK_STREAM;
  socklen_t size = sizeof type;
  if (S_ISSOCK(found.st_mode)) {
    sys::call(SYS_getsockopt, transfer.descriptor, SOL_SOCKET, SO_TYPE, &type, &size);
  }
  if (type != SOCK_STREAM) return Cutting::kMessage;
  const bool may_stop_early = transfer.direction == Direction::kIn && !transfer.wait_for_all;
  return may_stop_early ? Cutting::kStream : Cutting::kFullStream;
}

bool more_is_waiting(int descriptor) {
  pollfd query{descriptor, POLLIN, 0};
  const timespec at_once{};
  return sys::call(SYS_ppoll, &query, 1, &at_once, nullptr, 0) == 1 &&
         (query.revents & (POLLIN | POLLERR)) == POLLIN;
}

class Windows {
 public:
  Windows(const Transfer& transfer, WindowCall call, iovec* window, PinRequest* pins)
      : transfer_(transfer), call_(call), window_(window), pins_(pins) {}

  // Null if the pins are beyond their allowance.
  std::optional<ssize_t> call_pinned(std::size_t done, std::size_t size) {
    const std::span<iovec> window = cut(transfer_.buffers, done, size, window_);
    const Access access = transfer_.direction == Direction::kIn ? Access::kWrite : Access::kRead;
    for (std::size_t index = 0; index < window.size(); ++index) {
      pins_[index] = {managed_part(window[index].iov_base, window[index].iov_len), access};
    }
    const std::span pins(pins_, window.size());
    const Status pinned = EngineCall()->pin(pins, pin_allowance());
    if (pinned.failure == Failure::kNoRoom) return std::nullopt;
    require(pinned);
    const Finally unpin([&, generation = fork_generation()] {
      if (generation == fork_generation()) EngineCall()->unpin(pins);
    });
    return call_.function(call_.context, window, done);
  }

  ssize_t call_copied(std::size_t done, std::size_t size) {
    if (!copy_.grow(size)) return fail(ENOMEM);
    if (transfer_.direction == Direction::kOut) exchange(done, size);
    const iovec whole{copy_.data(), size};
    const ssize_t moved = call_.function(call_.context, {&whole, 1}, done);
    // With MSG_TRUNC a call reports more than it delivered.
    if (transfer_.direction == Direction::kIn && moved > 0) {
      exchange(done, std::min<std::size_t>(moved, size));
    }
    return moved;
  }

  void drop_copy() { copy_ = {}; }

 private:
  void exchange(std::size_t done, std::size_t size) {
    std::byte* at = copy_.data();
    for (const iovec& part : cut(transfer_.buffers, done, size, window_)) {
      if (transfer_.direction == Direction::kIn) {
        std::memcpy(part.iov_base, at, part.iov_len);
      } else {
        std::memcpy(at, part.iov_base, part.iov_len);
      }
      at += part.iov_len;
    }
  }

  const Transfer& transfer_;
  WindowCall call_;
  iovec* window_;
  PinRequest* pins_;
  MappedArray<std::byte> copy_;
};

std::size_t window_size(Cutting cutting, std::size_t remaining) {
  if (cutting == Cutting::kMessage) return remaining;
  // As large as may be, because only a single write is atomic against other writers.
  const std::size_t half = std::max(round_down(pin_allowance() / 2, kCopyWindow), kCopyWindow);
  const bool is_stream = cutting == Cutting::kStream || cutting == Cutting::kFullStream;
  return std::min(remaining, is_stream ? std::min(half, kStreamWindow) : half);
}

}  // namespace

std::span<iovec> cut(std::span<const iovec> buffers, std::size_t skip, std::size_t size,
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
  const Cutting cutting = cutting_for(transfer, total);
  const bool single = cutting == Cutting::kMessage || cutting == Cutting::kLent;
  Windows windows(transfer, call, window, pins);
  const Finally drop([&] { windows.drop_copy(); });
  std::size_t done = 0;
  while (true) {
    std::size_t size = window_size(cutting, total - done);
    std::optional<ssize_t> moved;
    if (cutting != Cutting::kLent) moved = windows.call_pinned(done, size);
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
    if (cutting == Cutting::kStream && !more_is_waiting(transfer.descriptor)) break;
  }
  return static_cast<ssize_t>(done);
}

}  // namespace ebbtide::preload
