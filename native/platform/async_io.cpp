#include "platform/async_io.hpp"

#include <poll.h>
#include <sys/syscall.h>

#include <algorithm>

namespace ebbtide {

AsyncIo::~AsyncIo() {
  if (context_ != 0) sys::call(SYS_io_destroy, context_);
}

bool AsyncIo::is_supported() {
  aio_context_t context = 0;
  return sys::call(SYS_io_setup, 0, &context) == -EINVAL;
}

bool AsyncIo::open() {
  if (context_ == 0 && !is_refused_)
    is_refused_ = sys::call(SYS_io_setup, capacity_, &context_) < 0;
  return !is_refused_;
}

void AsyncIo::run(Descriptor& file, bool writes, std::span<Transfer> transfers) {
  constexpr std::size_t kAtOnce = 32;  // these arrays lie on a signal stack
  if (!open()) return;
  const Descriptor::Use use(file);
  std::size_t started = 0;
  while (started < transfers.size()) {
    const std::size_t count = std::min(transfers.size() - started, kAtOnce);
    std::array<iocb, kAtOnce> requests{};
    std::array<iocb*, kAtOnce> pointers{};
    for (std::size_t index = 0; index < count; ++index) {
      const Transfer& transfer = transfers[started + index];
      iocb& request = *(pointers[index] = &requests[index]);
      request.aio_data = started + index;
      request.aio_lio_opcode = writes ? IOCB_CMD_PWRITE : IOCB_CMD_PREAD;
      request.aio_fildes = use.number;
      request.aio_buf = address_of(transfer.bytes);
      request.aio_nbytes = transfer.size;
      request.aio_offset = transfer.position;
    }
    const long accepted = sys::call(SYS_io_submit, context_, count, pointers.data());
    if (accepted <= 0) break;
    started += accepted;
  }
  while (started != 0) {
    std::array<io_event, kAtOnce> events{};
    const std::size_t count = std::min(started, kAtOnce);
    const long ended = sys::call(SYS_io_getevents, context_, count, count, events.data(), nullptr);
    if (ended == -EINTR) continue;
    if (ended < 0) {
      // This waits for the rest, so that none lands in a buffer that has been reused.
      sys::call(SYS_io_destroy, context_);
      context_ = 0;
      is_refused_ = true;
      return;
    }
    for (const io_event& event : std::span(events).first(ended)) {
      Transfer& transfer = transfers[event.data];
      transfer.is_done = event.res == static_cast<std::int64_t>(transfer.size);
    }
    started -= ended;
  }
}

bool AsyncIo::hold_open(Descriptor& file) {
  if (context_ != 0) return !is_refused_;
  if (!open()) return false;
  const Descriptor::Use use(file);
  iocb request{};
  constexpr std::uint16_t kPoll = 5;  // IOCB_CMD_POLL, which older headers lack
  request.aio_lio_opcode = kPoll;
  request.aio_fildes = use.number;
  request.aio_buf = POLLIN;
  const iocb* pointer = &request;
  io_event event{};
  const timespec no_wait{};
  is_refused_ = sys::call(SYS_io_submit, context_, 1, &pointer) != 1 ||
                sys::call(SYS_io_getevents, context_, 0, 1, &event, &no_wait) != 0;
  return !is_refused_;
}

}  // namespace ebbtide
