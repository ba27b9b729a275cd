// An open device as a whole, and its host memory.
#include "c_api/handles.hpp"

using namespace ebbtide;
using namespace ebbtide::c_api;

ebbtide_status ebbtide_close(ebbtide_device* device) {
  EBBTIDE_REQUIRE(enter(device));
  ebbtide_status result = EBBTIDE_OK;
  const auto note = [&](ebbtide_status status) { result = status != EBBTIDE_OK ? status : result; };
  while (!device->pins.empty()) note(ebbtide_unpin(*device->pins.begin()));
  while (!device->streams.empty()) note(ebbtide_destroy_stream(device->streams.back()));
  while (!device->buffers.empty()) note(ebbtide_free(*device->buffers.begin()));
  for (const auto& [memory, block] : device->host_memory) device->core.staging().free(block);
  note(report_queued_failure(*device));
  delete device;
  return result;
}

ebbtide_status ebbtide_get_stats(ebbtide_device* device, ebbtide_stats* stats) {
  EBBTIDE_REQUIRE(enter(device, {stats}));
  DeviceStats found{};
  std::size_t available = 0;
  EBBTIDE_REQUIRE(report(*device, device->core.stats(found)));
  EBBTIDE_REQUIRE(report(*device, device->core.available_bytes(available)));
  *stats = {.page_size = device->core.page_size(),
            .budget_bytes = device->core.budget(),
            .available_bytes = available,
            .used_bytes = found.pool.used_bytes,
            .resident_bytes = found.residency.frame_bytes,
            .peak_resident_bytes = found.peak_frame_bytes,
            .pinned_bytes = found.residency.pinned_bytes,
            .cached_bytes = found.residency.cached_bytes,
            .spilled_bytes = found.spilled_bytes,
            .spill_read_bytes = found.spill_read_bytes,
            .spill_written_bytes = found.spill_written_bytes,
            .reserved = {}};
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_trim(ebbtide_device* device) {
  EBBTIDE_REQUIRE(enter(device));
  std::size_t released = 0;
  return report(*device, device->core.trim(released));
}

ebbtide_status ebbtide_allocate_host(ebbtide_device* device, size_t size, void** memory) {
  EBBTIDE_REQUIRE(enter(device, {memory}));
  Range block;
  EBBTIDE_REQUIRE(report(*device, device->core.staging().allocate(size, block), size));
  *memory = bytes_at(block.start);
  const Locked locked(device->lock);
  device->host_memory[*memory] = block;
  return EBBTIDE_OK;
}

ebbtide_status ebbtide_free_host(ebbtide_device* device, void* memory) {
  EBBTIDE_REQUIRE(enter(device, {memory}));
  const Locked locked(device->lock);
  const auto entry = device->host_memory.extract(memory);
  if (entry.empty()) {
    return fail(EBBTIDE_INVALID, "that is not this device's host memory, or it has been freed");
  }
  device->core.staging().free(entry.mapped());
  return EBBTIDE_OK;
}
