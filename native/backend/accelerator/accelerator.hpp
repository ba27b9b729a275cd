// One accelerator, through the operations that every vendor's driver has.
//
// Any thread may call these, and they take no lock of ours. Each makes the device current and then
// restores the caller's. Calls that release something report nothing, since they fail only once the
// driver has shut down.
#pragma once

#include <memory>
#include <span>
#include <string>

#include "backend/driver.hpp"

namespace ebbtide {

class Accelerator {
 public:
  using Physical = std::uint64_t;
  using Stream = void*;  // null is the default stream
  using Event = void*;

  Accelerator() = default;
  Accelerator(const Accelerator&) = delete;
  Accelerator& operator=(const Accelerator&) = delete;
  virtual ~Accelerator() = default;

  // These two take a status of Failure::kDriver.
  virtual std::string describe(Status failed) const = 0;
  virtual bool is_out_of_memory(Status failed) const = 0;
  // The caller fills in the page sizes, which follow from the granularity.
  virtual DriverTraits traits() const = 0;
  // Says whether physical memory may be mapped at two addresses at once.
  virtual bool can_alias() const = 0;
  // Says whether one call may unmap several neighbouring mappings. This implies can_alias().
  virtual bool can_batch() const = 0;
  // Says whether the device with that index can be granted access to this one's memory.
  virtual bool is_reachable_from(int peer) const = 0;

  virtual Status granularity(std::size_t& bytes) = 0;
  virtual Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) = 0;

  // Sizes and addresses are multiples of the granularity. Memory is mapped whole and unmapped
  // whole. Unmapping does not wait for work that uses the memory.
  virtual Status reserve(std::size_t size, Address& start) = 0;
  virtual void unreserve(Range range) = 0;
  virtual Status create(std::size_t size, Physical& memory) = 0;
  virtual void release(Physical memory) = 0;
  virtual Status map(Range range, Physical memory) = 0;
  virtual Status unmap(Range range) = 0;
  // Lets this device and its peers read and write one or more whole mappings. Each new one needs
  // it.
  virtual Status grant_access(Range range, std::span<const int> peers) = 0;
  Status map_with_access(Range range, Physical memory, std::span<const int> peers = {}) {
    EBBTIDE_TRY(map(range, memory));
    const Status granted = grant_access(range, peers);
    if (!granted.ok()) static_cast<void>(unmap(range));
    return granted;
  }

  // The memory is page-locked.
  virtual Status allocate_host(std::size_t size, Address& start) = 0;
  virtual void free_host(Address start) = 0;

  // These only queue the work. `size` is not 0.
  virtual Status copy(CopyKind kind, Address to, Address from, std::size_t size, Stream stream) = 0;
  virtual Status zero(Range range, Stream stream) = 0;

  virtual Status create_stream(Stream& stream) = 0;
  virtual void destroy_stream(Stream stream) = 0;
  virtual Status wait_for_stream(Stream stream) = 0;
  virtual Status wait_for_device() = 0;
  virtual Status order_after(Stream stream, Event event) = 0;

  virtual Status create_event(Event& event) = 0;
  virtual void destroy_event(Event event) = 0;
  virtual Status record(Event event, Stream stream) = 0;
  virtual Status query(Event event, bool& complete) = 0;
  virtual Status wait_for_event(Event event) = 0;
};

// If the device cannot be used, these return null, and `why` gives a reason that names the library.
std::unique_ptr<Accelerator> connect_cuda(int index, std::string& why);
std::unique_ptr<Accelerator> connect_ascend(int index, std::string& why);

}  // namespace ebbtide
