// One accelerator, in verbs that every vendor's driver has.
//
// Any thread may call these: each makes the device current and then restores the caller's.
// Calls that give something up report nothing, since they fail only once the driver has gone.
#pragma once

#include <memory>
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

  // For a Failure::kDriver.
  virtual std::string describe(Status failed) const = 0;
  virtual bool is_out_of_memory(Status failed) const = 0;
  // But for the page sizes, which follow from the granularity.
  virtual DriverTraits traits() const = 0;
  // Whether physical memory may be mapped at two addresses at once.
  virtual bool can_alias() const = 0;

  virtual Status granularity(std::size_t& bytes) = 0;
  virtual Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) = 0;

  // Sizes and addresses are multiples of the granularity. Memory is mapped whole, for reading and
  // writing, and unmapped whole. Unmapping does not wait for work that uses the memory.
  virtual Status reserve(std::size_t size, Address& start) = 0;
  virtual void unreserve(Range range) = 0;
  virtual Status create(std::size_t size, Physical& memory) = 0;
  virtual void release(Physical memory) = 0;
  virtual Status map(Range range, Physical memory) = 0;
  virtual Status unmap(Range range) = 0;

  // Page-locked.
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

// Null, with a reason that names the library, if the device cannot be used.
std::unique_ptr<Accelerator> connect_cuda(int index, std::string& why);
std::unique_ptr<Accelerator> connect_ascend(int index, std::string& why);

}  // namespace ebbtide
