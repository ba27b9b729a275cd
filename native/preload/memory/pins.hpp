// A system call on a paged-out buffer raises no signal: it fails with EFAULT, or silently skips the
// buffer. So managed memory is pinned for the length of every call that hands it to the kernel.
// All of this is signal-safe. It takes the residency lock for managed memory only.
#pragma once

#include <array>
#include <span>

#include "preload/engine/arena.hpp"
#include "preload/engine/engine.hpp"

namespace ebbtide::preload {

// The managed part of a range that the program passed, however long it claims to be.
Range managed_part(const volatile void* start, std::size_t size);

// How much may be pinned before bulk transfers go through a copy instead.
std::size_t max_transfer_pin_bytes();
// How much more of the budget may go to memory that never leaves.
std::size_t room_to_wire();

// Ranges outside the arena cost one comparison.
class Pins {
 public:
  static constexpr std::size_t kCapacity = 6;

  Pins() {}  // NOLINT(modernize-use-equals-default): the union would delete it
  Pins(const volatile void* start, std::size_t size) { add(start, size); }
  Pins(const Pins&) = delete;
  Pins& operator=(const Pins&) = delete;
  ~Pins() {
    if (count_ != 0) release();
  }

  void add(const volatile void* start, std::size_t size, Access access = Access::kWrite) {
    if (is_managed(start)) [[unlikely]] {
      hold({managed_part(start, size), access});
    }
  }

 private:
  void hold(PinRequest request);
  void release();

  union {  // left uninitialised: this is on the path of every hooked call
    std::array<PinRequest, kCapacity> requests_;
  };
  std::size_t count_ = 0;
  std::uint32_t fork_generation_ = 0;
};

// For memory that the kernel or a device keeps using after the call: it stays in memory until it is
// freed. False, with a message, if the budget has no room for it.
[[nodiscard]] bool wire(const volatile void* start, std::size_t size, const char* call);
// The same for a call that cannot fail.
void wire_or_stop(const volatile void* start, std::size_t size, const char* call);

}  // namespace ebbtide::preload
