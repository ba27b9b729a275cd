// Checks that every call makes, and the messages for what a device refuses.
#include <algorithm>
#include <system_error>

#include "c_api/handles.hpp"

namespace ebbtide::c_api {
namespace {

thread_local std::string last_error;

ebbtide_status out_of_memory(ebbtide_device& device, std::size_t request, const std::string& cause,
                             const char* remedy) {
  DeviceStats stats{};
  static_cast<void>(device.core.stats(stats));
  const std::string wanted = request != 0 ? " for " + std::to_string(request) + " bytes" : "";
  return fail(EBBTIDE_OUT_OF_MEMORY,
              "the device " + device.name + " has no room" + wanted + ": " + cause +
                  ". The budget is " + std::to_string(device.core.budget()) + " bytes, with " +
                  std::to_string(stats.residency.pinned_bytes) + " pinned. " + remedy);
}

ebbtide_status over_capacity(ebbtide_device& device, std::size_t request) {
  return out_of_memory(device, request,
                       "its budget, host cache and spill file hold " +
                           std::to_string(device.core.capacity()) + " bytes",
                       "Free some buffers, or give it a spill_dir or a larger spill_limit.");
}

ebbtide_status report_failure(ebbtide_device& device, Status status, std::size_t request) {
  const std::string reason = std::generic_category().message(status.error);
  switch (status.failure) {
    case Failure::kSpillLimit: return over_capacity(device, request);
    case Failure::kSpillWrite:
      if (status.error != ENOSPC && status.error != EDQUOT) {
        return fail(EBBTIDE_FAILED, "cannot write the spill file: " + reason);
      }
      return out_of_memory(device, request, "the spill file cannot grow (" + reason + ")",
                           "Make room on that disk, or choose another spill_dir.");
    case Failure::kSpillRead: return fail(EBBTIDE_FAILED, "cannot read the spill file: " + reason);
    case Failure::kChecksum:
      return fail(EBBTIDE_FAILED, "the spill file returned other bytes than it was given");
    case Failure::kLedger:
      return fail(EBBTIDE_FAILED, "the device " + device.name + " cannot use its files: " + reason);
    default: break;
  }
  Driver& driver = device.core.driver();
  return fail(driver.is_out_of_memory(status) ? EBBTIDE_OUT_OF_MEMORY : EBBTIDE_FAILED,
              "the device " + device.name + " failed: " + driver.describe(status));
}

}  // namespace

ebbtide_status fail(ebbtide_status status, std::string message) {
  last_error = std::move(message);
  return status;
}

ebbtide_status enter(const ebbtide_device* device, std::initializer_list<const void*> needed) {
  if (device == nullptr || std::ranges::count(needed, nullptr) != 0) {
    return fail(EBBTIDE_INVALID, "a handle or a pointer that the call needs is NULL");
  }
  if (device->core.is_forked()) {
    return fail(EBBTIDE_INVALID, "a device cannot be used in a fork; open a new one here");
  }
  if (TaskThread::is_current()) {
    return fail(EBBTIDE_INVALID, "a task cannot call ebbtide, which may be waiting for the task");
  }
  return EBBTIDE_OK;
}

ebbtide_status check_owner(const ebbtide_device& device, const ebbtide_stream* stream) {
  if (stream == nullptr || &stream->device == &device) return EBBTIDE_OK;
  return fail(EBBTIDE_INVALID, "the stream belongs to another device");
}

ebbtide_status report(ebbtide_device& device, Outcome outcome, std::size_t request) {
  switch (outcome.refusal) {
    case Refusal::kNone: return EBBTIDE_OK;
    case Refusal::kOverBudget:
      return out_of_memory(device, request,
                           "too few of its pages, " + std::to_string(device.core.page_size()) +
                               " bytes each, are free of pins",
                           "Unpin some buffers, work in smaller pieces, or raise the budget.");
    case Refusal::kOverCapacity: return over_capacity(device, request);
    case Refusal::kNoAddresses:
      return out_of_memory(device, request, "it has run out of addresses or streams",
                           "Free some buffers or streams.");
    case Refusal::kFailed: return report_failure(device, outcome.status, request);
    default: return fail(EBBTIDE_INVALID, "the buffer was pinned meanwhile, or a handle has ended");
  }
}

ebbtide_status report_queued_failure(ebbtide_device& device) {
  const Locked locked(device.lock);
  return report(device, std::exchange(device.unreported_failure, {}));
}

}  // namespace ebbtide::c_api

const char* ebbtide_last_error() { return ebbtide::c_api::last_error.c_str(); }
