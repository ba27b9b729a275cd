// What the kernel tells about this process, its threads and its memory. All of it is signal-safe.
#pragma once

#include <sys/syscall.h>

#include <optional>

#include "platform/descriptor.hpp"

namespace ebbtide::sys {

// Ends every thread at once, and runs no exit handler.
[[noreturn]] void exit_process(int status);

// Like thread_id(), but does not even read errno, which a thread made by clone() may lack.
int bare_thread_id();
bool thread_has_ended(int thread);
// Both are 0 where /proc does not tell.
struct MainThread {
  bool has_ended;  // the process lives on after pthread_exit() in main, while it has other threads
  std::uint64_t blocked;  // the mask of the first 31 signals
};
MainThread describe_main_thread();
// A main thread that has ended still counts.
std::optional<std::int64_t> thread_count();

// The page faults so far that needed no disk, if the kernel counts them.
std::optional<std::int64_t> minor_faults_of_process();
std::optional<std::int64_t> minor_faults_of_thread();

struct MemoryUsage {
  std::int64_t anonymous_bytes;
  std::int64_t mapped_bytes;  // the resident pages of files and of shared memory
};
// The file stays with the process that opened it. Returns 0 or a negative errno.
long open_memory_usage(Descriptor& file);
// Gives nothing once the main thread has ended, because the kernel then reports zeros.
std::optional<MemoryUsage> read_memory_usage(Descriptor& file);
// The shared memory and tmpfs files of the whole machine.
std::int64_t machine_shared_bytes();

// Whether the base page that starts there has a mapping.
bool is_mapped(Address page);
// The bytes of the range's whole base pages that are not in memory. It stops near an unmapped one.
std::size_t absent_bytes(Range range);

}  // namespace ebbtide::sys
