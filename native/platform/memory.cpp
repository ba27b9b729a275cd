#include "platform/memory.hpp"

#include <linux/mempolicy.h>
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <sys/uio.h>

#include <array>

namespace ebbtide::sys {

std::size_t page_size() { return getauxval(AT_PAGESZ); }

// A huge page replaces one page table, which is a base page full of entries.
std::size_t huge_page_size() { return page_size() * (page_size() / sizeof(Address)); }

long map(Range range, int protection, int flags, int descriptor, off_t offset) {
  const long start = call(SYS_mmap, range.start, range.size, protection, flags, descriptor, offset);
#ifdef __SANITIZE_THREAD__
  // Only libc's call makes the sanitizer forget what other threads once did at these addresses.
  if (start >= 0 && range.start == 0 && descriptor < 0) {
    mmap(bytes_at(start), range.size, protection, flags | MAP_FIXED, -1, 0);
  }
#endif
  return start;
}

long map_zeros_over(Range range, int protection) {
  return map(range, protection, kLazyZeros | MAP_FIXED);
}

long reserve_exactly(Range range) {
  const long start = map(range, PROT_NONE, kLazyZeros | MAP_FIXED_NOREPLACE);
  if (start < 0 || static_cast<Address>(start) == range.start) return start;
  unmap(bytes_at(start), range.size);  // before Linux 4.17 the flag is only a hint
  return -EEXIST;
}

void* map_private(std::size_t bytes) {
  const long start = map({0, bytes}, kReadWrite, kLazyZeros);
  if (start < 0) return nullptr;
  // Tables are sparse, so a huge page for each touched entry would use up the budget.
  advise({static_cast<Address>(start), bytes}, MADV_NOHUGEPAGE);
  return bytes_at(start);
}

long unmap(void* start, std::size_t bytes) { return call(SYS_munmap, start, bytes); }

long remap(Range from, Range to, int flags) {
  return call(SYS_mremap, from.start, from.size, to.size, flags, to.start);
}

// MREMAP_DONTUNMAP would avoid the hole, but it leaves a mapping and a commit charge behind.
long move(Range from, Address to) {
  return remap(from, {to, from.size}, MREMAP_MAYMOVE | MREMAP_FIXED);
}

long move_each(Range from, Address to, int flags) {
  const long result = remap(from, {to, from.size}, flags);
  if (result != -EFAULT || from.size <= page_size()) return result;
  const std::size_t half = round_down(from.size / 2, page_size());
  const long upper = move_each({from.start + half, from.size - half}, to + half, flags);
  return upper < 0 ? upper : move_each({from.start, half}, to, flags);
}

long protect(Range range, int protection) {
  return call(SYS_mprotect, range.start, range.size, protection);
}

long protect_with_key(Range range, int protection, int key) {
  return call(SYS_pkey_mprotect, range.start, range.size, protection, key);
}

long advise(Range range, int advice) { return call(SYS_madvise, range.start, range.size, advice); }

std::size_t advise_all(std::span<const Range> ranges, int advice) {
  constexpr long kProcessMadvise = 440, kThisThread = -10000;  // which older headers lack
  static_assert(sizeof(Range) == sizeof(iovec) &&
                offsetof(Range, size) == offsetof(iovec, iov_len));
  long bytes = call(kProcessMadvise, kThisThread, ranges.data(), ranges.size(), advice, 0);
  std::size_t count = 0;
  for (const Range& range : ranges) {
    bytes -= static_cast<long>(range.size);
    if (bytes < 0) break;
    ++count;
  }
  return count;
}

long populate(Range range) {
  constexpr int kPopulateWrite = 23;  // MADV_POPULATE_WRITE, which older headers lack
  return advise(range, kPopulateWrite);
}

long map_in(Range range) {
  constexpr int kPopulateRead = 22;
  return advise(range, kPopulateRead);
}

long set_guards(Range range) {
  constexpr int kGuardInstall = 102;
  return advise(range, kGuardInstall);
}

long remove_guards(Range range) {
  constexpr int kGuardRemove = 103;
  return advise(range, kGuardRemove);
}

long bind_to_node(Range range, int node) {
  std::array<std::uint64_t, 16> nodes{};
  const auto bit = static_cast<std::size_t>(node);
  if (bit >= 64 * nodes.size()) return -EINVAL;
  nodes[bit / 64] = std::uint64_t{1} << (bit % 64);
  return call(SYS_mbind, range.start, range.size, MPOL_BIND, nodes.data(), 64 * nodes.size() + 1,
              0);
}

}  // namespace ebbtide::sys
