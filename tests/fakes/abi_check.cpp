// Compares ebbtide's declarations with a vendor's header: -DCUDA or -DASCEND. Types, layouts and
// constants are checked as this compiles, and the symbols' names as it runs.
#include <cstdio>
#include <cstring>
#include <set>
#include <type_traits>

#ifdef CUDA
#include <cuda.h>

#include "backend/accelerator/cuda_abi.hpp"
using namespace ebbtide::cuda;
using TheirProperties = CUmemAllocationProp;
#else
#include <acl/acl.h>

#include "backend/accelerator/ascend_abi.hpp"
using namespace ebbtide::ascend;
using TheirProperties = aclrtPhysicalMemProp;
#endif

namespace {

template <class Ours, class Theirs>
constexpr bool passes_as() {
  if constexpr (std::is_same_v<Ours, void*> || std::is_same_v<Ours, const void*>) {
    return std::is_pointer_v<Theirs>;
  } else if constexpr (std::is_pointer_v<Ours> && std::is_pointer_v<Theirs>) {
    return passes_as<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
  } else {
    return sizeof(Ours) == sizeof(Theirs) && std::is_class_v<Ours> == std::is_class_v<Theirs> &&
           std::is_pointer_v<Ours> == std::is_pointer_v<Theirs>;
  }
}

const Api api;
std::set<const char*> unchecked(api.library.symbols().begin(), api.library.symbols().end());

template <class... Ours, class Result, class... Theirs>
void check(const Api::Function<Ours...>& ours, Result (*)(Theirs...), const char* symbol) {
  static_assert(sizeof(Result) == sizeof(int) && (passes_as<Ours, Theirs>() && ...));
  const char* our_symbol = api.library.symbols()[ours.ordinal()];
  if (std::strcmp(our_symbol, symbol) != 0) std::printf("%s should be %s\n", our_symbol, symbol);
  unchecked.erase(our_symbol);
}

// The name is expanded before it is quoted, because cuda.h's macros rename functions to _v2 forms.
#define QUOTED(name) #name
#define SAME_FUNCTION(ours, theirs) check(api.ours, decltype(&theirs){}, QUOTED(theirs))
#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs))

SAME_FIELD(Properties, location.id, TheirProperties, location.id);
SAME_FIELD(Properties, location.type, TheirProperties, location.type);

#ifdef CUDA
SAME_FIELD(Properties, type, TheirProperties, type);
SAME_FIELD(Properties, handle_types, TheirProperties, requestedHandleTypes);
SAME_FIELD(Properties, windows_metadata, TheirProperties, win32HandleMetaData);
SAME_FIELD(Properties, flags, TheirProperties, allocFlags);
SAME_FIELD(Permission, location, CUmemAccessDesc, location);
SAME_FIELD(Permission, flags, CUmemAccessDesc, flags);

static_assert(kOutOfMemory == CUDA_ERROR_OUT_OF_MEMORY);
static_assert(kNotReady == CUDA_ERROR_NOT_READY);
static_assert(kSupportsVirtualMemory == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED);
static_assert(kPinnedAllocation == CU_MEM_ALLOCATION_TYPE_PINNED);
static_assert(kOnDevice == CU_MEM_LOCATION_TYPE_DEVICE);
static_assert(kReadWrite == CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
static_assert(kMinimumGranularity == CU_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(kPortableHostMemory == CU_MEMHOSTALLOC_PORTABLE);
static_assert(kNonBlockingStream == CU_STREAM_NON_BLOCKING);
static_assert(kUntimedEvent == CU_EVENT_DISABLE_TIMING);

void check_functions() {
  SAME_FUNCTION(init, cuInit);
  SAME_FUNCTION(error_name, cuGetErrorName);
  SAME_FUNCTION(count_devices, cuDeviceGetCount);
  SAME_FUNCTION(get_device, cuDeviceGet);
  SAME_FUNCTION(get_attribute, cuDeviceGetAttribute);
  SAME_FUNCTION(can_reach, cuDeviceCanAccessPeer);
  SAME_FUNCTION(retain_context, cuDevicePrimaryCtxRetain);
  SAME_FUNCTION(release_context, cuDevicePrimaryCtxRelease);
  SAME_FUNCTION(push_context, cuCtxPushCurrent);
  SAME_FUNCTION(pop_context, cuCtxPopCurrent);
  SAME_FUNCTION(synchronize_context, cuCtxSynchronize);
  SAME_FUNCTION(memory_info, cuMemGetInfo);
  SAME_FUNCTION(granularity, cuMemGetAllocationGranularity);
  SAME_FUNCTION(reserve, cuMemAddressReserve);
  SAME_FUNCTION(unreserve, cuMemAddressFree);
  SAME_FUNCTION(create, cuMemCreate);
  SAME_FUNCTION(release, cuMemRelease);
  SAME_FUNCTION(map, cuMemMap);
  SAME_FUNCTION(permit, cuMemSetAccess);
  SAME_FUNCTION(unmap, cuMemUnmap);
  SAME_FUNCTION(allocate_host, cuMemHostAlloc);
  SAME_FUNCTION(free_host, cuMemFreeHost);
  SAME_FUNCTION(upload, cuMemcpyHtoDAsync);
  SAME_FUNCTION(download, cuMemcpyDtoHAsync);
  SAME_FUNCTION(copy, cuMemcpyDtoDAsync);
  SAME_FUNCTION(fill, cuMemsetD8Async);
  SAME_FUNCTION(create_stream, cuStreamCreate);
  SAME_FUNCTION(destroy_stream, cuStreamDestroy);
  SAME_FUNCTION(synchronize_stream, cuStreamSynchronize);
  SAME_FUNCTION(wait_on_stream, cuStreamWaitEvent);
  SAME_FUNCTION(create_event, cuEventCreate);
  SAME_FUNCTION(destroy_event, cuEventDestroy);
  SAME_FUNCTION(record_event, cuEventRecord);
  SAME_FUNCTION(query_event, cuEventQuery);
  SAME_FUNCTION(synchronize_event, cuEventSynchronize);
}
#else
SAME_FIELD(Properties, handle_type, TheirProperties, handleType);
SAME_FIELD(Properties, type, TheirProperties, allocationType);
SAME_FIELD(Properties, memory, TheirProperties, memAttr);
SAME_FIELD(Properties, reserved, TheirProperties, reserve);

static_assert(kAlreadyInitialised == ACL_ERROR_REPEAT_INITIALIZE);
static_assert(kAllocationFailed == ACL_ERROR_RT_MEMORY_ALLOCATION);
static_assert(kDeviceOutOfMemory == ACL_ERROR_RT_DEVICE_OOM);
static_assert(kPinnedAllocation == ACL_MEM_ALLOCATION_TYPE_PINNED);
static_assert(kOnDevice == ACL_MEM_LOCATION_TYPE_DEVICE);
static_assert(kHighBandwidthMemory == ACL_HBM_MEM);
static_assert(kHugeHighBandwidthMemory == ACL_HBM_MEM_HUGE);
static_assert(kMinimumGranularity == ACL_RT_MEM_ALLOC_GRANULARITY_MINIMUM);
static_assert(kHostToDevice == ACL_MEMCPY_HOST_TO_DEVICE);
static_assert(kDeviceToHost == ACL_MEMCPY_DEVICE_TO_HOST);
static_assert(kDeviceToDevice == ACL_MEMCPY_DEVICE_TO_DEVICE);
static_assert(kEventStreamsCanWaitOn == ACL_EVENT_SYNC);
static_assert(kEventComplete == ACL_EVENT_RECORDED_STATUS_COMPLETE);

void check_functions() {
  SAME_FUNCTION(init, aclInit);
  SAME_FUNCTION(count_devices, aclrtGetDeviceCount);
  SAME_FUNCTION(set_device, aclrtSetDevice);
  SAME_FUNCTION(get_context, aclrtGetCurrentContext);
  SAME_FUNCTION(set_context, aclrtSetCurrentContext);
  SAME_FUNCTION(synchronize_device, aclrtSynchronizeDevice);
  SAME_FUNCTION(memory_info, aclrtGetMemInfo);
  SAME_FUNCTION(granularity, aclrtMemGetAllocationGranularity);
  SAME_FUNCTION(reserve, aclrtReserveMemAddress);
  SAME_FUNCTION(unreserve, aclrtReleaseMemAddress);
  SAME_FUNCTION(create, aclrtMallocPhysical);
  SAME_FUNCTION(release, aclrtFreePhysical);
  SAME_FUNCTION(map, aclrtMapMem);
  SAME_FUNCTION(unmap, aclrtUnmapMem);
  SAME_FUNCTION(allocate_host, aclrtMallocHost);
  SAME_FUNCTION(free_host, aclrtFreeHost);
  SAME_FUNCTION(copy, aclrtMemcpyAsync);
  SAME_FUNCTION(fill, aclrtMemsetAsync);
  SAME_FUNCTION(create_stream, aclrtCreateStream);
  SAME_FUNCTION(destroy_stream, aclrtDestroyStream);
  SAME_FUNCTION(synchronize_stream, aclrtSynchronizeStream);
  SAME_FUNCTION(wait_on_stream, aclrtStreamWaitEvent);
  SAME_FUNCTION(create_event, aclrtCreateEventExWithFlag);
  SAME_FUNCTION(destroy_event, aclrtDestroyEvent);
  SAME_FUNCTION(record_event, aclrtRecordEvent);
  SAME_FUNCTION(query_event, aclrtQueryEventStatus);
  SAME_FUNCTION(synchronize_event, aclrtSynchronizeEvent);
}
#endif

}  // namespace

int main() {
  check_functions();
  for (const char* symbol : unchecked) std::printf("%s is not checked\n", symbol);
}
