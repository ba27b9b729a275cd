// syscall(). The calls that have hooks go to them; for the rest, whatever looks like a pointer to
// managed memory is pinned.
#include <sys/mman.h>
#include <sys/syscall.h>

#include <algorithm>
#include <csignal>
#include <tuple>

#include "guest/descriptors.hpp"
#include "guest/exec.hpp"
#include "guest/io.hpp"
#include "guest/mmap.hpp"
#include "guest/pins.hpp"
#include "guest/registration.hpp"
#include "guest/transfer.hpp"

namespace ebbtide::guest {

EXPORT(int, mlock2, (const void*, size_t, unsigned))
EXPORT(int, mlockall, (int))
EXPORT(int, sigaltstack, (const stack_t*, stack_t*))

namespace {

using Words = std::array<long, 6>;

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

bool wire_ring_buffers(const Words& words) {
  constexpr int kRegisterBuffers = 0;
  if (static_cast<int>(words[1]) != kRegisterBuffers || words[2] == 0) return true;
  const std::span buffers(from_word<const iovec*>(words[2]), static_cast<unsigned>(words[3]));
  return std::ranges::all_of(buffers, [](const iovec& buffer) {
    return wire(buffer.iov_base, buffer.iov_len, "io_uring_register()");
  });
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
    case SYS_close_range: return through(hook_close_range, words);
    case SYS_dup3: return through(hook_dup3, words);
#ifdef SYS_dup2
    case SYS_dup2: return through(hook_dup2, words);
#endif
    case SYS_sigaltstack: return through(hook_sigaltstack, words);
    case SYS_mlockall: return through(hook_mlockall, words);
    default: break;
  }
  // Allocators make these calls raw so as not to be re-entered; only the arena concerns us.
  if (!is_managed(bytes_at(words[0]))) return std::nullopt;
  switch (number) {
    case SYS_getrandom: return through(hook_getrandom, words);
    case SYS_mmap: return through(hook_mmap, words);
    case SYS_munmap: return through(hook_munmap, words);
    case SYS_mremap: return through(hook_mremap, words);
    case SYS_mprotect: return through(hook_mprotect, words);
    case SYS_madvise: return through(hook_madvise, words);
    case SYS_mlock: words[2] = 0; [[fallthrough]];
    case SYS_mlock2: return through(hook_mlock2, words);
    case SYS_mbind: return 0;  // it would stay with the frame, not with the address
    default: return std::nullopt;
  }
}

// A buffer is usually followed by its size. Unused arguments are anything, and pinning what they
// seem to point to does no harm.
void pin_by_guess(Pins& pins, const Words& words) {
  for (std::size_t index = 0; index < words.size(); ++index) {
    if (!is_managed(bytes_at(words[index]))) continue;
    const std::size_t following = index + 1 < words.size() ? words[index + 1] : 0;
    const bool is_size = following <= std::max(pin_allowance(), 8 * kMiB);
    pins.add(bytes_at(words[index]), std::max(is_size ? following : 0, 4 * kKiB));
  }
}

}  // namespace

HOOK(long, syscall, (long number, long a, long b, long c, long d, long e, long f)) {
  Words words{a, b, c, d, e, f};
  Pins pins;
  std::uint64_t mask = 0;
  if (job_reference() == nullptr) {
    // Nothing is paged.
  } else if (number == SYS_futex) {
    for (const long word : {a, d, e}) pins.add(bytes_at(word), sizeof(timespec));
  } else if (const std::optional<long> result = through_hook(number, words)) {
    return *result;
  } else if ((number == SYS_io_uring_setup && !may_use("io_uring", ENOSYS)) ||
             (number == SYS_io_setup && !may_use("asynchronous I/O", ENOSYS))) {
    return -1;
  } else if (number == SYS_io_uring_register && !wire_ring_buffers(words)) {
    errno = ENOMEM;
    return -1;
  } else {
    if (number == SYS_rt_sigprocmask && b != 0) {
      mask = *from_word<const std::uint64_t*>(b) & ~(std::uint64_t{1} << (SIGSEGV - 1));
      words[1] = sys::word(&mask);
    }
    pin_by_guess(pins, words);
  }
  return std::apply([&](auto... word) { return NEXT(syscall)(number, word...); }, words);
}

}  // namespace ebbtide::guest
