// What the handles of ebbtide.h point to, and what the files that implement it share.
//
// A device's handle has one lock, for the fields that can change in all of its handles. It comes
// before the locks of the Device, and is never held while waiting for a stream or a transfer.
#pragma once

#include <string>
#include <unordered_map>
#include <unordered_set>

#include "c_api/ebbtide.h"
#include "c_api/task_thread.hpp"
#include "device/device.hpp"

struct ebbtide_device {
  ebbtide_device(std::unique_ptr<ebbtide::Driver> driver, std::string name)
      : name(std::move(name)),
        is_host(driver->traits().host_addressable),
        core(std::move(driver)) {}

  const std::string name;
  const bool is_host;
  ebbtide::Device core;

  ebbtide::Mutex lock;
  std::unordered_set<ebbtide_buffer*> buffers;
  std::unordered_set<ebbtide_pin*> pins;
  std::vector<ebbtide_stream*> streams;
  std::unordered_map<void*, ebbtide::Range> host_memory;
  // The caller's memory that queued moves will write, and when each of them ends.
  std::vector<std::pair<ebbtide::Range, ebbtide::StreamPoint>> expected_writes;
  ebbtide::Outcome unreported_failure;  // of a queued move
};

struct ebbtide_buffer {
  ebbtide_device& device;
  const ebbtide::Block block;
  const std::size_t size;
  const std::optional<ebbtide::Range> adopted_memory;
  const bool is_writable;
  // Stream pins up to this serial number were made for the block's earlier owners.
  const std::uint64_t serial = device.core.pin_serial();
  std::size_t pins = 0;  // those that have not been unpinned
  ebbtide::StreamPoint last_move{};
};

struct ebbtide_stream {
  ebbtide_device& device;
  ebbtide::StreamId id = ebbtide::kNoStream;
  void* handle = nullptr;
  // On the host this is the stream itself. An accelerator's stream gets it for its first move.
  std::unique_ptr<ebbtide::c_api::TaskThread> thread{};
  ebbtide::StreamId thread_id = ebbtide::kNoStream;
  std::size_t pins = 0;  // those that have not been unpinned
};

struct ebbtide_pin {
  ebbtide_device& device;
  ebbtide_stream* stream;
  std::vector<ebbtide_buffer*> buffers{};
  std::vector<ebbtide::PinRequest> requests{};
};

// Returns from the calling function unless the ebbtide_status is EBBTIDE_OK.
#define EBBTIDE_REQUIRE(expression)                                             \
  do {                                                                          \
    if (const ebbtide_status got = (expression); got != EBBTIDE_OK) return got; \
  } while (false)

namespace ebbtide::c_api {

// errors.cpp. Each sets the thread's last error, unless it returns EBBTIDE_OK.
ebbtide_status fail(ebbtide_status status, std::string message);
// Every call starts with this. `needed` are its other pointers that must not be null.
ebbtide_status enter(const ebbtide_device* device, std::initializer_list<const void*> needed = {});
template <class Handle>
ebbtide_status enter(const Handle* handle, std::initializer_list<const void*> needed = {}) {
  return enter(handle != nullptr ? &handle->device : nullptr, needed);
}
ebbtide_status check_owner(const ebbtide_device& device, const ebbtide_stream* stream);
// `request` is the bytes that were asked for, if any.
ebbtide_status report(ebbtide_device& device, Outcome outcome, std::size_t request = 0);
ebbtide_status report_queued_failure(ebbtide_device& device);

// streams.cpp
// This needs the lock.
ebbtide_status start_thread_of(ebbtide_stream& stream);
// Makes the stream's later work wait for the point.
Outcome follow(ebbtide_stream& stream, StreamPoint point);
// Keeps the first failure of queued work for report_queued_failure().
void note_outcome(ebbtide_device& device, Outcome outcome);

// moves.cpp
// The points after which no stream pins or moves the buffer any more. This needs the lock.
std::vector<StreamPoint> unfinished_work(ebbtide_buffer& buffer);
Outcome wait_for_all(Device& device, const std::vector<StreamPoint>& points);
Outcome wait_for_writes(ebbtide_device& device, Range memory);

}  // namespace ebbtide::c_api
