// The host as a device. Its streams are worker threads that the library runs, and this file only
// counts their tasks. A worker calls copy() and order_after() itself, when their turn comes.
//
// Every call is thread-safe, and none is signal-safe. A queue's lock is innermost.
#pragma once

#include "backend/driver.hpp"
#include "backend/host/host_backend.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

// Counts one stream's added and finished tasks. Its address is the stream's handle.
class HostQueue {
 public:
  void add_task() { ++added_; }
  void finish_task();

  std::uint64_t added() const { return added_; }
  bool has_finished(std::uint64_t tasks) const { return finished_ >= tasks; }
  void wait_a_while(std::uint64_t tasks);

 private:
  std::atomic<std::uint64_t> added_{0};
  std::atomic<std::uint64_t> finished_{0};
  Mutex lock_;
  Condition progress_;
};

class HostDriver : public Driver {
 public:
  DriverTraits traits() const override;
  Status capacity(std::size_t& free_bytes, std::size_t& total_bytes) override;
  Status reserve(const MemoryPlan& plan) override;
  Backend& memory() override { return backend_; }
  std::string describe(Status status) override;
  bool is_out_of_memory(Status status) override { return status.error == ENOMEM; }

  Status allocate_host(std::size_t size, std::byte*& memory) override;
  void free_host(std::byte* memory, std::size_t size) override;

  Status create_stream(NativeStream& stream) override;
  void destroy_stream(NativeStream stream) override;
  Status copy(NativeStream stream, Address to, Address from, std::size_t size,
              CopyKind kind) override;
  Status order_after(NativeStream stream, NativeEvent event) override;

  Status record(NativeStream stream, NativeEvent& event) override;
  Status query(NativeEvent event, bool& complete) override;
  Status wait(NativeEvent event) override;
  void recycle(NativeEvent event) override;

 private:
  HostBackend backend_;
};

}  // namespace ebbtide
