#include "preload/hooks/dma.hpp"

#include <aio.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstdarg>
#include <cstdlib>
#include <cstring>
#include <string_view>
#include <tuple>

#include "preload/engine/arena.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/memory/pins.hpp"
#include "preload/process/fallback.hpp"
#include "preload/support/guarded_copy.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"
#include "preload/support/messages.hpp"

namespace ebbtide::preload {
namespace {

bool wire_request(const aiocb* request) {
  return request == nullptr || (wire(request, sizeof *request, "aio") &&
                                wire(request->aio_buf, request->aio_nbytes, "aio"));
}

// The child of a vfork must leave its parent's allocator alone.
void fall_back_once(std::atomic<bool>& has_happened, const char* cause) {
  if (!(has_job() && is_vfork_child()) && !has_happened.exchange(true)) fall_back(cause);
}

constexpr std::string_view kDevices = "/dev/";
using DevicePath = std::array<char, 64>;

// Gives the start of a path under /dev, and nothing for any other path or a bad address.
std::optional<DevicePath> device_path_at(Address start) {
  DevicePath path{};
  for (std::size_t index = 0; index + 1 < path.size(); ++index) {
    const std::optional<char> letter = guarded_load<char>(start + index);
    if (!letter || (index < kDevices.size() && *letter != kDevices[index])) return std::nullopt;
    if (*letter == 0) break;
    path[index] = *letter;
  }
  return path;
}

}  // namespace

bool allow_dma_if_asked() {
  const char* allowed = std::getenv("EBBTIDE_ALLOW_DMA");
  if (allowed == nullptr || std::strcmp(allowed, "1") != 0) return false;
  static std::atomic<bool> has_happened;
  fall_back_once(has_happened, "EBBTIDE_ALLOW_DMA is set.");
  return true;
}

bool may_use(const char* facility, int refusal, bool is_probe) {
  if (!has_job() || allow_dma_if_asked()) return true;
  static std::atomic<bool> said;
  Text words;
  words << "refused " << facility
        << ", which would reach paged memory unseen. Most programs then do without. If this one "
           "cannot, and it uses only buffers that it has locked, registered or mapped itself, set "
           "EBBTIDE_ALLOW_DMA=1.";
  if (!is_probe) say_once(said, words.c_str());
  errno = refusal;
  return false;
}

bool may_open(const char* given) {
  if (given == nullptr || !expects_job()) return true;
  const std::optional<DevicePath> path = device_path_at(address_of(given));
  if (!path) return true;
  const std::string_view device = path->data() + kDevices.size();
  const auto is_one_of = [&](std::initializer_list<std::string_view> families) {
    return std::ranges::any_of(families, [&](auto family) { return device.starts_with(family); });
  };
  if (device.starts_with("infiniband/")) return may_use("RDMA", EACCES);
  // Other fabrics, MPI's shared address spaces, and drivers that live in the process.
  if (is_one_of({"cxi", "hfi1", "knem", "xpmem", "vfio/"})) return may_use(path->data(), EACCES);
  // Such a driver follows pointers to any depth, and its device may reach any address.
  if (is_one_of({"nvidia", "kfd", "dri/", "dxg", "accel", "neuron", "davinci"})) {
    static std::atomic<bool> has_happened;
    fall_back_once(has_happened,
                   "it uses an accelerator. Host memory that it registers by the driver's usual "
                   "call is kept in place; any other way of registering it is not seen.");
  }
  return true;
}

bool wire_for_kernel(long number, const Words& words) {
  // Numbers that older headers lack. The request's structure starts with its range.
  constexpr long kSeal = 462;
  constexpr unsigned kRegisterUserfaults = 0xc020aa00;
  Range range;
  if (number == kSeal) range = {static_cast<Address>(words[0]), static_cast<std::size_t>(words[1])};
  if (number == SYS_ioctl && static_cast<unsigned>(words[1]) == kRegisterUserfaults) {
    range = guarded_load<Range>(words[2]).value_or(Range{});
  }
  if (wire(bytes_at(range.start), range.size, number == kSeal ? "mseal()" : "userfaultfd"))
    return true;
  errno = ENOMEM;
  return false;
}

bool wire_ring_buffers(const iovec* buffers, unsigned count) {
  return buffers == nullptr || std::all_of(buffers, buffers + count, [](const iovec& buffer) {
           return wire(buffer.iov_base, buffer.iov_len, "io_uring_register()");
         });
}

HOOK(int, mlock, (const void* start, size_t size)) {
  return wire(start, size, "mlock()") ? NEXT(mlock)(start, size) : fail(ENOMEM);
}
HOOK(int, mlock2, (const void* start, size_t size, unsigned flags)) {
  return wire(start, size, "mlock2()") ? NEXT(mlock2)(start, size, flags) : fail(ENOMEM);
}
HOOK(int, mlockall, (int flags)) {
  if (!has_job()) return NEXT(mlockall)(flags);
  static std::atomic<bool> said;
  say_once(said, "refused mlockall(): nothing could be paged. Lock single buffers with mlock().");
  return fail(ENOMEM);
}

#define HOOK_AIO(name)                                                 \
  HOOK(int, name, (aiocb * request)) {                                 \
    return wire_request(request) ? NEXT(name)(request) : fail(EAGAIN); \
  }
HOOK_AIO(aio_read)
HOOK_AIO(aio_read64)
HOOK_AIO(aio_write)
HOOK_AIO(aio_write64)

#define HOOK_AIO_SYNC(name)                                                                       \
  HOOK(int, name, (int operation, aiocb* request)) {                                              \
    return wire(request, sizeof *request, "aio") ? NEXT(name)(operation, request) : fail(EAGAIN); \
  }
HOOK_AIO_SYNC(aio_fsync)
HOOK_AIO_SYNC(aio_fsync64)

#define HOOK_AIO_LIST(name)                                                        \
  HOOK(int, name, (int mode, aiocb* const* list, int count, sigevent* event)) {    \
    const bool wired = std::all_of(list, list + std::max(count, 0), wire_request); \
    return wired ? NEXT(name)(mode, list, count, event) : fail(EAGAIN);            \
  }
HOOK_AIO_LIST(lio_listio)
HOOK_AIO_LIST(lio_listio64)

// The kernel writes to these mutexes by itself, as when their owner dies.
HOOK(int, pthread_mutex_init, (pthread_mutex_t * mutex, const pthread_mutexattr_t* attributes)) {
  if (is_managed(mutex) && attributes != nullptr) {
    int robustness = 0, protocol = 0;
    pthread_mutexattr_getrobust(attributes, &robustness);
    pthread_mutexattr_getprotocol(attributes, &protocol);
    const bool shared_with_kernel =
        robustness == PTHREAD_MUTEX_ROBUST || protocol == PTHREAD_PRIO_INHERIT;
    if (shared_with_kernel && !wire(mutex, sizeof(pthread_mutex_t), "a robust mutex"))
      return ENOMEM;
  }
  return NEXT(pthread_mutex_init)(mutex, attributes);
}

// The kernel writes signal frames to a stack, so a stack cannot be brought back by a signal.

HOOK(int, pthread_attr_setstack, (pthread_attr_t * attributes, void* start, size_t size)) {
  if (!wire(start, size, "a thread's stack")) return ENOMEM;
  return NEXT(pthread_attr_setstack)(attributes, start, size);
}

HOOK(void, makecontext, (ucontext_t * context, void (*body)(), int count, ...)) {
  wire_or_stop(context->uc_stack.ss_sp, context->uc_stack.ss_size, "a coroutine's stack");
  wire_or_stop(context, sizeof *context, "a coroutine's context");
  set_kernel_part(context->uc_sigmask, kernel_part(context->uc_sigmask) & ~kReservedSignals);
  std::array<long, 16> words{};
  va_list arguments;
  va_start(arguments, count);
  for (int index = 0; index < std::min<int>(count, words.size()); ++index) {
    words[index] = va_arg(arguments, long);
  }
  va_end(arguments);
  std::apply([&](auto... word) { NEXT(makecontext)(context, body, count, word...); }, words);
}

}  // namespace ebbtide::preload
