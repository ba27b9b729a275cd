// A strict libgmem.so. Released pages read as noise, since nothing promises zeros.
#include "machine.hpp"

using fake::machine;

// The real library rounds inwards, so a caller that means more than whole pages has a bug.
extern "C" int gmemFreeEager(unsigned long start, std::size_t size, void* stream) {
  constexpr std::size_t kPage = 2 << 20;
  const fake::Locked locked(machine.lock);
  fake::require(stream == nullptr, "there is no such stream");
  fake::require(size != 0 && (start | size) % kPage == 0, "the range is not whole pages");
  if (machine["virtual_memory"] == 0) return -1;  // as where /dev/gmem is missing
  if (machine.should_fail()) return -ENOMEM;
  fake::fill_with_noise(reinterpret_cast<void*>(start), size);
  machine["released_bytes"] += size;
  return 0;
}
