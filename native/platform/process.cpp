#include "platform/process.hpp"

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cstring>
#include <string_view>

#include "platform/memory.hpp"

namespace ebbtide::sys {
namespace {

std::optional<std::int64_t> minor_faults(int scope) {
  rusage usage{};
  // Every thread has had a fault, so a count of 0 is from a sandbox that keeps none.
  if (call(SYS_getrusage, scope, &usage) < 0 || usage.ru_minflt == 0) return std::nullopt;
  return usage.ru_minflt;
}

}  // namespace

void exit_process(int status) {
  while (true) call(SYS_exit_group, status);
}

int bare_thread_id() { return static_cast<int>(gate(SYS_gettid)); }

bool thread_has_ended(int thread) { return call(SYS_tkill, thread, 0) == -ESRCH; }

MainThread describe_main_thread() {
  constexpr int kFlagsField = 9, kBlockedField = 32;
  constexpr std::uint64_t kExiting = 4;  // PF_EXITING, which is set before a join returns
  Descriptor file;
  std::array<char, 768> text{};
  if (file.open("/proc/self/stat", O_RDONLY) == 0)
    file.call(SYS_read, text.data(), text.size() - 1);
  // The second field is the name, which may hold spaces and brackets.
  const char* name_end = std::strrchr(text.data(), ')');
  if (name_end == nullptr) return {};
  const auto number = [&](int field) {
    const char* space = name_end;
    for (; field > 2 && space != nullptr; --field) space = std::strchr(space + 1, ' ');
    std::uint64_t value = 0;
    if (space != nullptr) std::from_chars(space + 1, text.end(), value);
    return value;
  };
  const bool is_zombie = std::string_view(name_end).starts_with(") Z");
  return {is_zombie || (number(kFlagsField) & kExiting) != 0, number(kBlockedField)};
}

// The directory has a link for each thread, and two more.
std::optional<std::int64_t> thread_count() {
  struct stat found{};
  if (Descriptor::stat("/proc/self/task", found) < 0) return std::nullopt;
  return static_cast<std::int64_t>(found.st_nlink) - 2;
}

std::optional<std::int64_t> minor_faults_of_process() { return minor_faults(RUSAGE_SELF); }
std::optional<std::int64_t> minor_faults_of_thread() { return minor_faults(RUSAGE_THREAD); }

long open_memory_usage(Descriptor& file) { return file.open("/proc/self/statm", O_RDONLY); }

std::optional<MemoryUsage> read_memory_usage(Descriptor& file) {
  std::array<char, 96> text{};
  if (file.read_at(text.data(), text.size() - 1, 0) <= 0) return std::nullopt;
  std::int64_t size = 0, resident = 0, mapped = 0;
  const char* next = text.data();
  for (std::int64_t* field : {&size, &resident, &mapped}) {
    next = std::from_chars(next, text.end(), *field).ptr + 1;
  }
  if (size == 0) return std::nullopt;
  const auto page = static_cast<std::int64_t>(page_size());
  return MemoryUsage{(resident - mapped) * page, mapped * page};
}

std::int64_t machine_shared_bytes() {
  struct sysinfo machine{};
  call(SYS_sysinfo, &machine);
  return static_cast<std::int64_t>(machine.sharedram * machine.mem_unit);
}

bool is_mapped(Address page) { return call(SYS_msync, page, 1, MS_ASYNC) != -ENOMEM; }

std::size_t absent_bytes(Range range) {
  const std::size_t page = page_size();
  std::array<unsigned char, 512> states{};
  std::size_t absent = 0;
  for (Range rest = range.inner(page); !rest.empty();) {
    const std::size_t pages = std::min(rest.size / page, states.size());
    if (call(SYS_mincore, rest.start, pages * page, states.data()) < 0) break;
    absent += std::count_if(states.begin(), states.begin() + pages,
                            [](unsigned char state) { return (state & 1) == 0; });
    rest = Range::between(rest.start + pages * page, rest.end());
  }
  return absent * page;
}

}  // namespace ebbtide::sys
