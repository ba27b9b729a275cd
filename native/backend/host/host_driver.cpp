#include "backend/host/host_driver.hpp"

#include <unistd.h>

#include <cstring>
#include <system_error>

#include "platform/memory.hpp"

namespace ebbtide {
namespace {

struct HostEvent {
  HostQueue& queue;
  std::uint64_t tasks;

  bool complete() const { return queue.has_finished(tasks); }
};

HostEvent* event_at(NativeEvent event) { return reinterpret_cast<HostEvent*>(event); }
HostQueue* queue_at(NativeStream stream) { return reinterpret_cast<HostQueue*>(stream); }

}  // namespace

void HostQueue::finish_task() {
  const Locked locked(lock_);
  ++finished_;
  progress_.notify_all();
}

// The wait is bounded, so that Python gets to see a Ctrl-C.
void HostQueue::wait_a_while(std::uint64_t tasks) {
  const Locked locked(lock_);
  if (!has_finished(tasks)) progress_.wait(lock_, 100 * sys::kMillisecond);
}

DriverTraits HostDriver::traits() const {
  return {.smallest_page_size = sys::page_size(),
          .alignment = 64,
          .host_addressable = true,
          .dlpack_device_type = 1};
}

Status HostDriver::capacity(std::size_t& free_bytes, std::size_t& total_bytes) {
  free_bytes = sysconf(_SC_AVPHYS_PAGES) * sys::page_size();
  total_bytes = sysconf(_SC_PHYS_PAGES) * sys::page_size();
  return {};
}

Status HostDriver::reserve(const MemoryPlan& plan) {
  return backend_.open({.page_size = plan.page_size,
                        .space_bytes = plan.space_bytes,
                        .max_frames = plan.max_frames,
                        .numa_node = plan.numa_node});
}

std::string HostDriver::describe(Status status) {
  return "the kernel refused memory or a mapping: " + std::generic_category().message(status.error);
}

Status HostDriver::allocate_host(std::size_t size, std::byte*& memory) {
  memory = static_cast<std::byte*>(sys::map_private(size));
  return memory != nullptr ? Status{} : Status{Failure::kMapping, ENOMEM};
}

void HostDriver::free_host(std::byte* memory, std::size_t size) { sys::unmap(memory, size); }

Status HostDriver::create_stream(NativeStream& stream) {
  stream = address_of(new HostQueue);
  return {};
}

void HostDriver::destroy_stream(NativeStream stream) { delete queue_at(stream); }

Status HostDriver::copy(NativeStream, Address to, Address from, std::size_t size, CopyKind) {
  std::memmove(bytes_at(to), bytes_at(from), size);
  return {};
}

Status HostDriver::order_after(NativeStream, NativeEvent event) {
  while (!event_at(event)->complete()) EBBTIDE_TRY(wait(event));
  return {};
}

Status HostDriver::record(NativeStream stream, NativeEvent& event) {
  event = address_of(new HostEvent{*queue_at(stream), queue_at(stream)->added()});
  return {};
}

Status HostDriver::query(NativeEvent event, bool& complete) {
  complete = event_at(event)->complete();
  return {};
}

Status HostDriver::wait(NativeEvent event) {
  event_at(event)->queue.wait_a_while(event_at(event)->tasks);
  return {};
}

void HostDriver::recycle(NativeEvent event) { delete event_at(event); }

}  // namespace ebbtide
