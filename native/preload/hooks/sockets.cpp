// The send and receive families.
#include <algorithm>

#include "preload/engine/arena.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/traps.hpp"
#include "preload/memory/staging.hpp"
#include "preload/memory/transfer.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {
namespace {

Splitting splitting_for(int flags) {
  if ((flags & MSG_ZEROCOPY) != 0) return Splitting::kRetained;
  const bool single = (flags & (MSG_PEEK | MSG_OOB | MSG_TRUNC | MSG_ERRQUEUE | MSG_FASTOPEN)) != 0;
  return single ? Splitting::kMessage : Splitting::kByDescriptor;
}

std::span<const iovec> buffers_of(const msghdr& message) {
  return preload::buffers_of(message.msg_iov, static_cast<long>(message.msg_iovlen));
}

bool involves_managed(const msghdr* message) {
  return has_joined() && message != nullptr &&
         (is_managed(message) || is_managed(message->msg_name) ||
          is_managed(message->msg_control) || preload::involves_managed(buffers_of(*message)));
}

// The kernel ends a read where descriptors come.
bool ends_read(msghdr& message) {
  for (cmsghdr* item = CMSG_FIRSTHDR(&message); item; item = CMSG_NXTHDR(&message, item)) {
    if (item->cmsg_level == SOL_SOCKET && item->cmsg_type == SCM_RIGHTS) return true;
  }
  return (message.msg_flags & MSG_CTRUNC) != 0;
}

// `call` gets a message for each window. Only the first has the address and sends the control
// data, whereas control data may arrive with any.
template <class Call>
ssize_t exchange_in_windows(int socket, Direction direction, msghdr& message, int flags,
                            const Call& call) {
  if (buffers_of(message).empty()) return call(message);
  const msghdr given = message;
  const bool receives = direction == Direction::kIn;
  const auto call_window = [&](std::span<const iovec> window, std::size_t done) -> ssize_t {
    msghdr part = given;
    if (done != 0) {
      if (receives && ends_read(message)) return 0;
      part.msg_name = nullptr;
      part.msg_namelen = 0;
      if (!receives) part.msg_controllen = 0;
    }
    part.msg_iov = const_cast<iovec*>(window.data());
    part.msg_iovlen = window.size();
    const ssize_t moved = call(part);
    if (moved < 0) return moved;
    if (done == 0) message.msg_namelen = part.msg_namelen;
    if (done == 0 || part.msg_controllen != 0) message.msg_controllen = part.msg_controllen;
    message.msg_flags = (done == 0 ? 0 : message.msg_flags) | part.msg_flags;
    return moved;
  };
  return transfer_vector(
      {socket, direction, buffers_of(given), splitting_for(flags), (flags & MSG_WAITALL) != 0},
      call_window);
}

// Leaves the results in `message`, which is not managed.
template <class Call>
ssize_t exchange(int socket, Direction direction, msghdr& message, int flags, const Call& call) {
  Staging staging;
  msghdr staged = message;
  staged.msg_name = staging.add(static_cast<char*>(message.msg_name), message.msg_namelen);
  staged.msg_control = staging.add(static_cast<char*>(message.msg_control), message.msg_controllen);
  const ssize_t moved = exchange_in_windows(socket, direction, staged, flags, call);
  message.msg_namelen = staged.msg_namelen;
  message.msg_controllen = staged.msg_controllen;
  message.msg_flags = staged.msg_flags;
  return staging.copy_back() ? moved : fail(EFAULT);
}

bool involves_managed(mmsghdr* messages, unsigned count) {
  if (!has_joined() || messages == nullptr) return false;
  return std::ranges::any_of(std::span(messages, std::min<unsigned>(count, UIO_MAXIOV)),
                             [](const mmsghdr& each) { return involves_managed(&each.msg_hdr); });
}

// One message at a time, as the kernel does it. `move` returns what its one call did.
template <class Move>
int one_by_one(mmsghdr* messages, unsigned count, const Move& move) {
  int done = 0;
  for (mmsghdr& each : std::span(messages, std::min<unsigned>(count, UIO_MAXIOV))) {
    const std::optional<ssize_t> moved = move(each.msg_hdr, done);
    if (!moved || *moved < 0) return done == 0 ? -1 : done;
    each.msg_len = *moved;
    ++done;
  }
  return done;
}

}  // namespace

HOOK(ssize_t, recvfrom,
     (int socket, void* start, size_t size, int flags, sockaddr* from, socklen_t* from_size)) {
  Staging staging;
  from = staging.add(from, sizeof(sockaddr_storage));
  from_size = staging.add(from_size);
  const auto call = [&](void* at, size_t part, size_t done) {
    return TRANSFER(recvfrom)(socket, at, part, flags, done == 0 ? from : nullptr, from_size);
  };
  const ssize_t moved = transfer_buffer(socket, Direction::kIn, start, size, call,
                                        splitting_for(flags), (flags & MSG_WAITALL) != 0);
  return staging.copy_back() ? moved : fail(EFAULT);
}

HOOK(ssize_t, sendto,
     (int socket, const void* start, size_t size, int flags, const sockaddr* to,
      socklen_t to_size)) {
  Staging staging;
  to = staging.add(to, to_size);
  const auto call = [&](void* at, size_t part, size_t) {
    return TRANSFER(sendto)(socket, at, part, flags, to, to_size);
  };
  return transfer_buffer(socket, Direction::kOut, start, size, call, splitting_for(flags));
}

HOOK(ssize_t, recv, (int socket, void* start, size_t size, int flags)) {
  if (!is_managed(start)) return TRANSFER(recv)(socket, start, size, flags);
  return hook_recvfrom(socket, start, size, flags, nullptr, nullptr);
}

HOOK(ssize_t, send, (int socket, const void* start, size_t size, int flags)) {
  if (!is_managed(start)) return TRANSFER(send)(socket, start, size, flags);
  return hook_sendto(socket, start, size, flags, nullptr, 0);
}

HOOK(ssize_t, __recv_chk, (int socket, void* start, size_t size, size_t capacity, int flags)) {
  return hook_recv(socket, start, checked(size, capacity), flags);
}

HOOK(ssize_t, __recvfrom_chk,
     (int socket, void* start, size_t size, size_t capacity, int flags, sockaddr* from,
      socklen_t* from_size)) {
  return hook_recvfrom(socket, start, checked(size, capacity), flags, from, from_size);
}

HOOK(ssize_t, recvmsg, (int socket, msghdr* message, int flags)) {
  if (!involves_managed(message)) return TRANSFER(recvmsg)(socket, message, flags);
  msghdr copy = *message;
  const ssize_t moved = exchange(socket, Direction::kIn, copy, flags, [&](msghdr& part) {
    return TRANSFER(recvmsg)(socket, &part, flags);
  });
  *message = copy;
  return moved;
}

HOOK(ssize_t, sendmsg, (int socket, const msghdr* message, int flags)) {
  if (!involves_managed(message)) return TRANSFER(sendmsg)(socket, message, flags);
  msghdr copy = *message;
  return exchange(socket, Direction::kOut, copy, flags,
                  [&](msghdr& part) { return TRANSFER(sendmsg)(socket, &part, flags); });
}

HOOK(int, recvmmsg, (int socket, mmsghdr* messages, unsigned count, int flags, timespec* timeout)) {
  if (!involves_managed(messages, count) && transferring_trap == nullptr) {
    Staging staging;
    const int received = UNTRAPPED(recvmmsg)(socket, messages, count, flags, staging.add(timeout));
    return staging.copy_back() ? received : fail(EFAULT);
  }
  // As in the kernel, the time-out is looked at only between messages.
  const sys::Nanoseconds deadline =
      timeout == nullptr ? INT64_MAX
                         : sys::now() + timeout->tv_sec * sys::kSecond + timeout->tv_nsec;
  return one_by_one(messages, count, [&](msghdr& message, int done) -> std::optional<ssize_t> {
    if (done != 0 && sys::now() >= deadline) return std::nullopt;
    const bool waits = done == 0 || (flags & MSG_WAITFORONE) == 0;
    return hook_recvmsg(socket, &message, (flags & ~MSG_WAITFORONE) | (waits ? 0 : MSG_DONTWAIT));
  });
}

HOOK(int, sendmmsg, (int socket, mmsghdr* messages, unsigned count, int flags)) {
  if (!involves_managed(messages, count))
    return UNTRAPPED(sendmmsg)(socket, messages, count, flags);
  bool came_up_short = false;
  return one_by_one(messages, count, [&](msghdr& message, int) -> std::optional<ssize_t> {
    if (came_up_short) return std::nullopt;
    ssize_t size = 0;
    for (const iovec& buffer : buffers_of(message)) size += static_cast<ssize_t>(buffer.iov_len);
    const ssize_t moved = hook_sendmsg(socket, &message, flags);
    came_up_short = moved < size;
    return moved;
  });
}

}  // namespace ebbtide::preload
