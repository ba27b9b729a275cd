// A strict libcuda.so.1. It is written against NVIDIA's own header, not ebbtide's declarations.
#include <cuda.h>

#include <span>

#include "machine.hpp"

using fake::machine;
using fake::require;

struct CUctx_st {
  int device;
  int references;
};

namespace {

bool initialised = false;
CUctx_st contexts[] = {{0, 0}, {1, 0}, {2, 0}, {3, 0}};
thread_local CUcontext stack[8];
thread_local int depth = 0;

int current_device() {
  require(depth != 0, "no context is current");
  return stack[depth - 1]->device;
}

fake::Stream& stream(CUstream handle) { return machine.stream(handle, current_device()); }

void check(const CUmemAllocationProp& properties) {
  CUmemAllocationProp expected{};
  expected.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  expected.location = {CU_MEM_LOCATION_TYPE_DEVICE, current_device()};
  require(std::memcmp(&properties, &expected, sizeof expected) == 0, "the properties are wrong");
}

// Runs a call that tests cannot make fail, because it only releases or queries something.
template <class Body>
CUresult call(Body body) {
  const fake::Locked locked(machine.lock);
  require(initialised, "cuInit comes first");
  return fake::result_of<CUresult>(body);
}

// Runs a call that a test can make fail.
template <class Body>
CUresult fallible(Body body) {
  const CUresult refused = call([&] {
    current_device();
    return machine.should_fail() ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  });
  return refused != CUDA_SUCCESS ? refused : call(body);
}

}  // namespace

extern "C" int fake_current_device() { return depth != 0 ? current_device() : -1; }

CUresult cuInit(unsigned flags) {
  const fake::Locked locked(machine.lock);
  require(flags == 0, "cuInit takes no flags");
  initialised = machine["devices"] != 0;
  return initialised ? CUDA_SUCCESS : CUDA_ERROR_NO_DEVICE;
}

CUresult cuGetErrorName(CUresult error, const char** name) {
  *name = error == CUDA_ERROR_OUT_OF_MEMORY ? "CUDA_ERROR_OUT_OF_MEMORY"
          : error == CUDA_ERROR_NO_DEVICE   ? "CUDA_ERROR_NO_DEVICE"
                                            : nullptr;
  return *name != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetCount(int* count) {
  return call([&] { *count = machine["devices"]; });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return call([&] {
    *device = ordinal;
    return ordinal >= 0 && ordinal < machine["devices"] ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
  });
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  require(attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED, "which attribute?");
  return call([&] { *value = machine["virtual_memory"]; });
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice device, CUdevice peer) {
  return call([&] { *can = device != peer && machine["has_peers"] != 0; });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return call([&] {
    *context = &contexts[device];
    ++contexts[device].references;
    ++machine["objects"];
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return call([&] {
    require(contexts[device].references-- > 0, "a context is released too often");
    --machine["objects"];
  });
}

CUresult cuCtxPushCurrent(CUcontext context) {
  return call([&] {
    require(context != nullptr && context->references > 0, "the context is not retained");
    require(depth < 8, "contexts are pushed and never popped");
    stack[depth++] = context;
  });
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  current_device();
  *context = stack[--depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  return call([&] { machine.finish_device(current_device()); });
}

CUresult cuMemGetInfo(size_t* free, size_t* total) {
  return fallible([&] {
    *free = machine.free_bytes(current_device());
    *total = 2 * machine["capacity"];
  });
}

CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp* properties,
                                       CUmemAllocationGranularity_flags option) {
  return fallible([&] {
    check(*properties);
    require(option == CU_MEM_ALLOC_GRANULARITY_MINIMUM, "which granularity?");
    *granularity = machine.granularity();
  });
}

CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  return fallible([&] {
    require(size != 0 && size % machine.granularity() == 0, "a reservation is whole granules");
    require((alignment & (alignment - 1)) == 0 && hint == 0 && flags == 0, "bad reservation");
    *start = machine.reserve(size, alignment);
    return *start != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t size) {
  return call([&] { require(machine.unreserve(start) == size, "the reservation's size differs"); });
}

CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                     const CUmemAllocationProp* properties, unsigned long long flags) {
  return fallible([&] {
    check(*properties);
    require(flags == 0, "cuMemCreate takes no flags");
    *handle = reinterpret_cast<fake::Address>(machine.create(current_device(), size));
    return *handle != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
  });
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return call([&] { machine.release(reinterpret_cast<void*>(handle)); });
}

CUresult cuMemMap(CUdeviceptr start, size_t size, size_t offset,
                  CUmemGenericAllocationHandle handle, unsigned long long flags) {
  return fallible([&] {
    require(offset == 0 && flags == 0, "cuMemMap takes no offset or flags");
    machine.map(start, size, machine.memory(reinterpret_cast<void*>(handle)));
  });
}

CUresult cuMemSetAccess(CUdeviceptr start, size_t size, const CUmemAccessDesc* access,
                        size_t count) {
  return fallible([&] {
    require(count != 0, "access is set for no device");
    ++machine["grants"];
    for (const CUmemAccessDesc& each : std::span(access, count)) {
      require(each.location.type == CU_MEM_LOCATION_TYPE_DEVICE &&
                  each.flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE,
              "the access is wrong");
      machine.permit(start, size, each.location.id);
    }
  });
}

// One call may cover several neighbouring mappings, as in NVIDIA's samples.
CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  return call([&] {
    current_device();
    ++machine["unmaps"];
    size_t done = machine.unmap(start);
    while (done < size) done += machine.unmap(start + done);
    require(done == size, "only a whole mapping can be unmapped");
  });
}

CUresult cuMemHostAlloc(void** start, size_t size, unsigned flags) {
  require(flags == CU_MEMHOSTALLOC_PORTABLE, "which host memory?");
  return fallible([&] { *start = machine.allocate_host(size); });
}

CUresult cuMemFreeHost(void* start) {
  return call([&] { machine.free_host(start); });
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t size, CUstream handle) {
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(on, {machine.on_device(to, size, on), machine.on_host(from, size)});
  });
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t size, CUstream handle) {
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(on, {machine.on_host(to, size), machine.on_device(from, size, on)});
  });
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream handle) {
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(on, {machine.on_device(to, size, on), machine.on_device(from, size, on)});
  });
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream handle) {
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(on, {.to = machine.on_device(to, size, on), .value = value});
  });
}

CUresult cuStreamCreate(CUstream* handle, unsigned flags) {
  require(flags == CU_STREAM_NON_BLOCKING, "the stream would wait for the default one");
  return fallible(
      [&] { *handle = reinterpret_cast<CUstream>(machine.create_stream(current_device())); });
}

CUresult cuStreamDestroy(CUstream handle) {
  require(handle != nullptr, "the default stream cannot be destroyed");
  return call([&] { machine.destroy_stream(stream(handle)); });
}

CUresult cuStreamSynchronize(CUstream handle) {
  return call([&] { machine.finish({&stream(handle), stream(handle).queued}); });
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event, unsigned flags) {
  require(flags == 0, "cuStreamWaitEvent takes no flags");
  return fallible([&] { machine.queue(stream(handle), {.after = machine.event(event).point}); });
}

CUresult cuEventCreate(CUevent* event, unsigned flags) {
  require(flags == CU_EVENT_DISABLE_TIMING, "a timed event is slow");
  return fallible(
      [&] { *event = reinterpret_cast<CUevent>(machine.create_event(current_device())); });
}

CUresult cuEventDestroy(CUevent event) {
  return call([&] { machine.destroy_event(event); });
}

CUresult cuEventRecord(CUevent event, CUstream handle) {
  return fallible([&] { machine.record(machine.event(event), stream(handle)); });
}

CUresult cuEventQuery(CUevent event) {
  return call(
      [&] { return machine.poll(machine.event(event)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY; });
}

CUresult cuEventSynchronize(CUevent event) {
  return call([&] { machine.finish(machine.event(event).point); });
}
