// The part of Huawei's AscendCL that ebbtide calls. Where acl.h is installed, the tests compare
// this with it.
#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/accelerator/driver_library.hpp"

namespace ebbtide::ascend {

using Flags = std::uint64_t;
using Handle = void*;  // physical memory, a context, a stream or an event

inline constexpr int kAlreadyInitialised = 100002;
inline constexpr int kAllocationFailed = 207001;
inline constexpr int kDeviceOutOfMemory = 207018;

inline constexpr int kPinnedAllocation = 0;
inline constexpr int kOnDevice = 1;
inline constexpr int kHighBandwidthMemory = 1;
inline constexpr int kHugeHighBandwidthMemory = 4;
inline constexpr Flags kReserveForHugePages = 1;
inline constexpr int kMinimumGranularity = 0;
inline constexpr int kHostToDevice = 1;
inline constexpr int kDeviceToHost = 2;
inline constexpr int kDeviceToDevice = 3;
inline constexpr std::uint32_t kEventStreamsCanWaitOn = 1;
inline constexpr int kEventComplete = 1;  // the opposite of aclrtStreamQuery's

// These fields are in the opposite order to CUDA's.
struct Location {
  std::uint32_t id = 0;
  int type = kOnDevice;
};

struct Properties {
  int handle_type = 0;
  int type = kPinnedAllocation;
  int memory = kHugeHighBandwidthMemory;
  Location location;
  std::uint64_t reserved = 0;
};

struct Api {
  template <class... Arguments>
  using Function = DriverLibrary::Function<Arguments...>;

  DriverLibrary library{"libascendcl.so"};

  Function<const char*> init{library, "aclInit"};
  Function<std::uint32_t*> count_devices{library, "aclrtGetDeviceCount"};
  Function<std::int32_t> set_device{library, "aclrtSetDevice"};
  Function<Handle*> get_context{library, "aclrtGetCurrentContext"};
  Function<Handle> set_context{library, "aclrtSetCurrentContext"};
  Function<> synchronize_device{library, "aclrtSynchronizeDevice"};

  Function<int, std::size_t*, std::size_t*> memory_info{library, "aclrtGetMemInfo"};
  Function<Properties*, int, std::size_t*> granularity{library, "aclrtMemGetAllocationGranularity",
                                                       DriverLibrary::Need::kOptional};
  Function<void**, std::size_t, std::size_t, void*, Flags> reserve{library,
                                                                   "aclrtReserveMemAddress"};
  Function<void*> unreserve{library, "aclrtReleaseMemAddress"};
  Function<Handle*, std::size_t, const Properties*, Flags> create{library, "aclrtMallocPhysical"};
  Function<Handle> release{library, "aclrtFreePhysical"};
  Function<void*, std::size_t, std::size_t, Handle, Flags> map{library, "aclrtMapMem"};
  Function<void*> unmap{library, "aclrtUnmapMem"};
  Function<void**, std::size_t> allocate_host{library, "aclrtMallocHost"};
  Function<void*> free_host{library, "aclrtFreeHost"};

  Function<void*, std::size_t, const void*, std::size_t, int, Handle> copy{library,
                                                                           "aclrtMemcpyAsync"};
  Function<void*, std::size_t, std::int32_t, std::size_t, Handle> fill{library, "aclrtMemsetAsync"};

  Function<Handle*> create_stream{library, "aclrtCreateStream"};
  Function<Handle> destroy_stream{library, "aclrtDestroyStream"};
  Function<Handle> synchronize_stream{library, "aclrtSynchronizeStream"};
  Function<Handle, Handle> wait_on_stream{library, "aclrtStreamWaitEvent"};
  // Only this kind of event can be recorded again without a reset.
  Function<Handle*, std::uint32_t> create_event{library, "aclrtCreateEventExWithFlag"};
  Function<Handle> destroy_event{library, "aclrtDestroyEvent"};
  Function<Handle, Handle> record_event{library, "aclrtRecordEvent"};
  Function<Handle, int*> query_event{library, "aclrtQueryEventStatus"};
  Function<Handle> synchronize_event{library, "aclrtSynchronizeEvent"};
};

}  // namespace ebbtide::ascend
