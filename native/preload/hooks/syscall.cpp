// syscall(). The calls that have hooks go to them; the rest are left to the trap. Where there is
// none, whatever looks like a pointer to managed memory is pinned.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"
#include "preload/hooks/call_numbers.hpp"
#include "preload/hooks/dma.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/hooks/futex.hpp"
#include "preload/hooks/zone_calls.hpp"
#include "preload/memory/pins.hpp"
#include "preload/signals/masks.hpp"
#include "preload/support/hook.hpp"
#include "preload/support/job.hpp"

namespace ebbtide::preload {
namespace {

template <class T>
T from_word(long word) {
  if constexpr (std::is_pointer_v<T>) {
    return reinterpret_cast<T>(word);
  } else {
    return static_cast<T>(word);
  }
}

template <class Result, class... Parameters>
long through(Result (*hook)(Parameters...), const Words& words) {
  return [&]<std::size_t... kIndex>(std::index_sequence<kIndex...>) {
    return sys::word(hook(from_word<Parameters>(words[kIndex])...));
  }(std::index_sequence_for<Parameters...>{});
}

}  // namespace

bool changes_managed_mapping(long number, const Words& words) {
  constexpr std::array<long, 10> kCalls{SYS_pkey_mprotect, SYS_mmap,    SYS_munmap, SYS_mremap,
                                        SYS_mprotect,      SYS_madvise, SYS_mlock,  SYS_mlock2,
                                        SYS_msync,         SYS_mbind};
  const bool moves_in =
      number == SYS_mremap && (words[3] & MREMAP_FIXED) != 0 && is_managed(bytes_at(words[4]));
  return (is_managed(bytes_at(words[0])) || moves_in) &&
         std::ranges::find(kCalls, number) != kCalls.end();
}

std::optional<long> through_hook(long number, Words words) {
  switch (number) {
    case SYS_read: return through(hook_read, words);
    case SYS_write: return through(hook_write, words);
    case SYS_pread64: return through(hook_pread64, words);
    case SYS_pwrite64: return through(hook_pwrite64, words);
    case SYS_readv: return through(hook_readv, words);
    case SYS_writev: return through(hook_writev, words);
    case SYS_preadv: return through(hook_preadv64, words);
    case SYS_pwritev: return through(hook_pwritev64, words);
    case SYS_preadv2:
    case SYS_pwritev2:
      words[4] = words[5];  // the kernel takes the offset in two words
      return number == SYS_preadv2 ? through(hook_preadv64v2, words)
                                   : through(hook_pwritev64v2, words);
    case SYS_vmsplice: return through(hook_vmsplice, words);
    case SYS_process_vm_readv: return through(hook_process_vm_readv, words);
    case SYS_process_vm_writev: return through(hook_process_vm_writev, words);
    case SYS_recvfrom: return through(hook_recvfrom, words);
    case SYS_sendto: return through(hook_sendto, words);
    case SYS_recvmsg: return through(hook_recvmsg, words);
    case SYS_sendmsg: return through(hook_sendmsg, words);
    case SYS_recvmmsg: return through(hook_recvmmsg, words);
    case SYS_sendmmsg: return through(hook_sendmmsg, words);
    case SYS_execve: return through(hook_execve, words);
    case SYS_execveat: return through(hook_execveat, words);
    case SYS_close: return through(hook_close, words);
    case kCloseRange: return through(hook_close_range, words);
    case SYS_dup3: return through(hook_dup3, words);
#ifdef SYS_dup2
    case SYS_dup2: return through(hook_dup2, words);
#endif
    case SYS_rt_sigaction: return through(raw_sigaction, words);
    case SYS_sigaltstack: return through(hook_sigaltstack, words);
    case SYS_mlockall: return through(hook_mlockall, words);
    default: break;
  }
  if (number == SYS_getrandom && is_managed(bytes_at(words[0]))) {
    return through(hook_getrandom, words);
  }
  // Allocators make these calls raw so as not to be re-entered; only the arena concerns us.
  if (!changes_managed_mapping(number, words)) return std::nullopt;
  switch (number) {
    case SYS_mmap: return through(hook_mmap, words);
    case SYS_munmap: return through(hook_munmap, words);
    case SYS_mremap: return through(hook_mremap, words);
    case SYS_mprotect: return through(hook_mprotect, words);
    case SYS_pkey_mprotect: return through(hook_pkey_mprotect, words);
    case SYS_madvise: return through(hook_madvise, words);
    case SYS_mlock: words[2] = 0; [[fallthrough]];
    case SYS_mlock2: return through(hook_mlock2, words);
    case SYS_msync: return through(hook_msync, words);
    case SYS_mbind: return 0;  // the policy would stay with the frame, not with the address
    default: return std::nullopt;
  }
}

namespace {

// Another library's wrapper behind ours may make its call by syscall(), and must not reach our hook
// again.
std::optional<long> through_hook_once(long number, const Words& words) {
  static thread_local constinit long in_progress = -1;
  if (in_progress == number) return std::nullopt;
  const long outer = std::exchange(in_progress, number);
  // An exec from a vfork child never comes back to undo this.
  if (number == SYS_execve || number == SYS_execveat) in_progress = outer;
  const std::optional<long> result = through_hook(number, words);
  in_progress = outer;
  return result;
}

// These calls get no pins. Their unused arguments are stale registers, and some return twice or
// never.
bool takes_no_buffer(long number) {
  constexpr std::array<long, 9> kCalls{SYS_gettid,      SYS_getpid,     SYS_tgkill,
                                       SYS_sched_yield, SYS_membarrier, SYS_exit,
                                       SYS_exit_group,  SYS_clone,      kPidfdOpen};
  return std::ranges::find(kCalls, number) != kCalls.end();
}

std::optional<std::size_t> wait_mask_argument(long number) {
  switch (number) {
    case SYS_rt_sigsuspend: return 0;
    case SYS_ppoll: return 3;
    case SYS_epoll_pwait: return 4;
    default: return std::nullopt;
  }
}

// A buffer is usually followed by its size. Unused arguments can hold anything, and pinning what
// they seem to point to does no harm.
void pin_by_guess(Pins& pins, const Words& words) {
  for (std::size_t index = 0; index < words.size(); ++index) {
    if (!is_managed(bytes_at(words[index]))) continue;
    const std::size_t following = index + 1 < words.size() ? words[index + 1] : 0;
    const std::size_t size = following <= UINT32_MAX ? following : 0;
    pins.add(bytes_at(words[index]),
             std::clamp(size, 4 * kKiB, std::max(max_transfer_pin_bytes(), 8 * kMiB)));
  }
}

// libuv, which PyTorch and uvloop embed, tries these two rings for every event loop.
bool is_libuv_probe(const Words& words) {
  constexpr std::uint32_t kKernelPolls = 2;
  const auto* parameters = from_word<const std::uint32_t*>(words[1]);
  if (parameters == nullptr) return false;
  return static_cast<int>(words[0]) == ((parameters[2] & kKernelPolls) != 0 ? 64 : 256);
}

}  // namespace

bool is_allowed(long number, const Words& words) {
  if (number == SYS_openat || number == kOpenat2) return may_open(from_word<const char*>(words[1]));
#ifdef SYS_open
  if (number == SYS_open) return may_open(from_word<const char*>(words[0]));
#endif
  if (number == kIoUringSetup) return may_use("io_uring", ENOSYS, is_libuv_probe(words));
  if (number == SYS_io_setup) return may_use("asynchronous I/O", ENOSYS);
  if (!wire_for_kernel(number, words)) return false;
  if (number != kIoUringRegister) return true;
  // The later two requests take a structure that holds the list and its length.
  constexpr int kBuffers = 0, kTaggedBuffers = 15, kUpdateBuffers = 16;
  const auto request = static_cast<int>(words[1]);
  const auto* fields = from_word<const std::uint64_t*>(words[2]);
  bool wired = true;
  if (request == kBuffers) {
    wired = wire_ring_buffers(from_word<const iovec*>(words[2]), words[3]);
  } else if (request == kTaggedBuffers && fields != nullptr) {
    wired = wire_ring_buffers(from_word<const iovec*>(fields[2]), fields[0]);
  } else if (request == kUpdateBuffers && fields != nullptr) {
    wired = wire_ring_buffers(from_word<const iovec*>(fields[1]), fields[3]);
  }
  if (!wired) errno = ENOMEM;
  return wired;
}

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
  Words words{a, b, c, d, e, f};
  const auto call = [number](const Words& given) { return next_syscall(number, given); };
  // This way is never trapped.
  const auto call_as_engine = [number](const Words& given) {
    return std::apply([&](auto... word) { return sys::call(number, word...); }, given);
  };
  if (!has_job()) return call(words);
  if (number == SYS_futex) {
    const FutexCall futex(words);
    const long result = futex.needs_pages() ? futex.make(call_as_engine) : call_as_engine(words);
    return result < 0 ? fail<long>(static_cast<int>(-result)) : result;
  }
  if (takes_no_buffer(number)) {
    return number == SYS_clone ? call(words) : sys::gate(number, a, b, c, d, e, f);
  }
  if (number == SYS_mmap && !is_managed(bytes_at(a))) {
    const MapRequest request{from_word<int>(c), from_word<int>(d), from_word<int>(e), f};
    const auto mapped = map_in_zone(bytes_at(a), b, request, __builtin_return_address(0));
    if (mapped) return as_libc_result<long>(*mapped);
  }
  if (const std::optional<long> result = through_hook_once(number, words)) return *result;
  if (pages_all_memory()) return call(words);
  if (!is_allowed(number, words)) return -1;
  std::optional<MaskWithoutReserved> mask;
  std::optional<WaitMask> wait_mask;
  if (number == SYS_rt_sigprocmask) {
    words[1] = sys::word(mask.emplace(from_word<const sigset_t*>(words[1])).get());
  } else if (const std::optional<std::size_t> index = wait_mask_argument(number)) {
    words[*index] = sys::word(wait_mask.emplace(from_word<const sigset_t*>(words[*index])).get());
  }
  Pins pins;
  pin_by_guess(pins, words);
  return call(words);
}

long next_syscall(long number, const Words& words) {
  return std::apply([&](auto... word) { return NEXT(syscall)(number, word...); }, words);
}

}  // namespace ebbtide::preload
