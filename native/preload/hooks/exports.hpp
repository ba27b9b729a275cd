// The hooks that other hooks call. syscall() and the trap use most of them.
#pragma once

#include <sys/socket.h>
#include <sys/types.h>
#include <sys/uio.h>

#include <csignal>
#include <optional>

#include "platform/signals.hpp"
#include "preload/signals/interruption.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {

EXPORT(ssize_t, read, (int, void*, size_t))
EXPORT(ssize_t, write, (int, const void*, size_t))
EXPORT(ssize_t, pread64, (int, void*, size_t, off_t))
EXPORT(ssize_t, pwrite64, (int, const void*, size_t, off_t))
EXPORT(ssize_t, readv, (int, const iovec*, int))
EXPORT(ssize_t, writev, (int, const iovec*, int))
EXPORT(ssize_t, preadv64, (int, const iovec*, int, off_t))
EXPORT(ssize_t, pwritev64, (int, const iovec*, int, off_t))
EXPORT(ssize_t, preadv64v2, (int, const iovec*, int, off_t, int))
EXPORT(ssize_t, pwritev64v2, (int, const iovec*, int, off_t, int))
EXPORT(ssize_t, vmsplice, (int, const iovec*, size_t, unsigned))
EXPORT(ssize_t, getrandom, (void*, size_t, unsigned))
EXPORT(ssize_t, process_vm_readv, (pid_t, const iovec*, long, const iovec*, long, long))
EXPORT(ssize_t, process_vm_writev, (pid_t, const iovec*, long, const iovec*, long, long))
EXPORT(ssize_t, recvfrom, (int, void*, size_t, int, sockaddr*, socklen_t*))
EXPORT(ssize_t, sendto, (int, const void*, size_t, int, const sockaddr*, socklen_t))
EXPORT(ssize_t, recvmsg, (int, msghdr*, int))
EXPORT(ssize_t, sendmsg, (int, const msghdr*, int))
EXPORT(int, recvmmsg, (int, mmsghdr*, unsigned, int, timespec*))
EXPORT(int, sendmmsg, (int, mmsghdr*, unsigned, int))

EXPORT(void*, mmap, (void*, size_t, int, int, int, off_t))
EXPORT(int, munmap, (void*, size_t))
EXPORT(void*, mremap, (void*, size_t, size_t, int, void*))
EXPORT(int, mprotect, (void*, size_t, int))
EXPORT(int, pkey_mprotect, (void*, size_t, int, int))
EXPORT(int, msync, (void*, size_t, int))
EXPORT(int, madvise, (void*, size_t, int))
EXPORT(int, mlock2, (const void*, size_t, unsigned))
EXPORT(int, mlockall, (int))

EXPORT(int, execve, (const char*, char* const*, char* const*))
EXPORT(int, execveat, (int, const char*, char* const*, char* const*, int))

EXPORT(int, close, (int))
EXPORT(int, close_range, (unsigned, unsigned, int))
EXPORT(int, dup2, (int, int))
EXPORT(int, dup3, (int, int, int))

EXPORT(int, sigaltstack, (const stack_t*, stack_t*))
// Replaces the rt_sigaction system call, which has no libc function of its own.
long raw_sigaction(int signal, const KernelAction* action, KernelAction* old, size_t mask_size);

// The next syscall(), which is trapped like any other code.
long next_syscall(long number, const Words& words);

// What syscall() and the trap have in common.

// Gives nothing if the call has no hook, or needs none. It returns as libc does.
std::optional<long> through_hook(long number, Words words);
bool changes_managed_mapping(long number, const Words& words);
// False, with errno set, for a call that would give the kernel memory that may move.
bool is_allowed(long number, const Words& words);
// Makes an execve or execveat with that mask, and returns as the kernel does.
long exec_from_trap(long number, Words words, Interruption& interruption, KernelMask mask);

// What libc's fortified variants do when a size exceeds the buffer.
extern "C" [[noreturn]] void fail_buffer_check() __asm__("__chk_fail");

inline size_t checked(size_t size, size_t capacity) {
  if (size > capacity) fail_buffer_check();
  return size;
}

}  // namespace ebbtide::preload
