// What a library device needs beyond its memory: streams, events, copies and host memory.
//
// Any thread may make any of these calls at any time, so a driver selects its own context, and then
// restores the thread's previous one. A driver's locks come after the device's lock and the
// residency lock. No call is signal-safe.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "backend/backend.hpp"

namespace ebbtide {

// The vendor's handles. A stream may be a framework's own, and 0 may name its default one.
using NativeStream = std::uintptr_t;
using NativeEvent = std::uintptr_t;

enum class CopyKind : std::uint8_t { kToDevice, kToHost, kWithinDevice };

struct DriverTraits {
  std::size_t page_size = 2 * kMiB;           // the default for a device
  std::size_t smallest_page_size = 2 * kMiB;  // both are powers of two
  std::size_t alignment = 512;                // of every block
  std::size_t padding = 0;                    // bytes that kernels may touch after a block
  bool host_addressable = false;              // the processor can use pinned addresses
  int dlpack_device_type = 0;                 // a DLDeviceType; 0 for none
};

struct MemoryPlan {
  std::size_t page_size = 0;
  std::size_t space_bytes = 0;
  std::size_t max_frames = 0;
  int numa_node = -1;  // negative: unbound
};

class Driver {
 public:
  Driver() = default;
  Driver(const Driver&) = delete;
  Driver& operator=(const Driver&) = delete;
  // Releases the space and every frame, attached or not. No stream may have work left on them.
  virtual ~Driver() = default;

  virtual DriverTraits traits() const = 0;
  virtual Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) = 0;
  // Opens memory(). After a failure it may be called again, with less space.
  virtual Status reserve(const MemoryPlan& plan) = 0;
  // A page is parked only once the host has seen the end of all work that pinned it.
  virtual Backend& memory() = 0;
  // Describes a failure of this driver or of its memory, and names the vendor's library.
  virtual std::string describe(Status status) = 0;
  // Says whether the failure means that the device has no memory left.
  virtual bool is_out_of_memory(Status) { return false; }
  // Lets another device of the same kind, given by its index, reach the pinned pages of this one.
  virtual Status admit_peer(int) { return {Failure::kMapping}; }

  // The memory is page-aligned, and page-locked where copies need that.
  virtual Status allocate_host(std::size_t size, std::byte*& memory) = 0;
  virtual void free_host(std::byte* memory, std::size_t size) = 0;

  virtual Status create_stream(NativeStream& stream) = 0;
  virtual void destroy_stream(NativeStream stream) = 0;
  // Queues a copy between host memory and attached pages, or between attached pages.
  virtual Status copy(NativeStream stream, Address to, Address from, std::size_t size,
                      CopyKind kind) = 0;
  // Makes the stream's later work wait for the event.
  virtual Status order_after(NativeStream stream, NativeEvent event) = 0;

  // Gives an event, new or recycled, that completes with the work queued on the stream so far.
  virtual Status record(NativeStream stream, NativeEvent& event) = 0;
  virtual Status query(NativeEvent event, bool& complete) = 0;
  // Blocks the calling thread. It may return early, so the caller must query again.
  virtual Status wait(NativeEvent event) = 0;
  virtual void recycle(NativeEvent event) = 0;
  // Waits for every stream, including those whose handles are not known, if there can be any.
  virtual Status wait_for_all_streams() { return {}; }
};

// Opens device `index` of a kind: "cuda:0" is ("cuda", 0). On failure it returns null, and `why`
// says what is missing. On success, a `why` that is not empty is a warning for the user.
std::unique_ptr<Driver> open_driver(std::string_view kind, int index, std::string& why);

}  // namespace ebbtide
