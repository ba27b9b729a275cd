// The part of NVIDIA's driver interface that ebbtide calls. The tests compare it with cuda.h.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "backend/accelerator/driver_library.hpp"

namespace ebbtide::cuda {

using Pointer = std::uint64_t;
using Physical = std::uint64_t;
using Flags = std::uint64_t;
using Handle = void*;  // a context, stream or event

inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotReady = 600;

inline constexpr int kSupportsVirtualMemory = 102;
inline constexpr int kPinnedAllocation = 1;
inline constexpr int kOnDevice = 1;
inline constexpr int kReadWrite = 3;
inline constexpr int kMinimumGranularity = 0;
inline constexpr unsigned kPortableHostMemory = 1;
inline constexpr unsigned kNonBlockingStream = 1;
inline constexpr unsigned kUntimedEvent = 2;

struct Location {
  int type = kOnDevice;
  int id = 0;
};

struct Properties {
  int type = kPinnedAllocation;
  int handle_types = 0;
  Location location;
  void* windows_metadata = nullptr;
  std::array<std::uint8_t, 8> flags{};
};

struct Permission {
  Location location;
  int flags = kReadWrite;
};

struct Api {
  template <class... Arguments>
  using Function = DriverLibrary::Function<Arguments...>;

  DriverLibrary library{"libcuda.so.1"};

  Function<unsigned> init{library, "cuInit"};
  Function<int, const char**> error_name{library, "cuGetErrorName"};
  Function<int*> count_devices{library, "cuDeviceGetCount"};
  Function<int*, int> get_device{library, "cuDeviceGet"};
  Function<int*, int, int> get_attribute{library, "cuDeviceGetAttribute"};
  Function<int*, int, int> can_reach{library, "cuDeviceCanAccessPeer"};
  Function<Handle*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Function<int> release_context{library, "cuDevicePrimaryCtxRelease_v2"};
  Function<Handle> push_context{library, "cuCtxPushCurrent_v2"};
  Function<Handle*> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<> synchronize_context{library, "cuCtxSynchronize"};

  Function<std::size_t*, std::size_t*> memory_info{library, "cuMemGetInfo_v2"};
  Function<std::size_t*, const Properties*, int> granularity{library,
                                                             "cuMemGetAllocationGranularity"};
  Function<Pointer*, std::size_t, std::size_t, Pointer, Flags> reserve{library,
                                                                       "cuMemAddressReserve"};
  Function<Pointer, std::size_t> unreserve{library, "cuMemAddressFree"};
  Function<Physical*, std::size_t, const Properties*, Flags> create{library, "cuMemCreate"};
  Function<Physical> release{library, "cuMemRelease"};
  Function<Pointer, std::size_t, std::size_t, Physical, Flags> map{library, "cuMemMap"};
  Function<Pointer, std::size_t, const Permission*, std::size_t> permit{library, "cuMemSetAccess"};
  Function<Pointer, std::size_t> unmap{library, "cuMemUnmap"};
  Function<void**, std::size_t, unsigned> allocate_host{library, "cuMemHostAlloc"};
  Function<void*> free_host{library, "cuMemFreeHost"};

  Function<Pointer, const void*, std::size_t, Handle> upload{library, "cuMemcpyHtoDAsync_v2"};
  Function<void*, Pointer, std::size_t, Handle> download{library, "cuMemcpyDtoHAsync_v2"};
  Function<Pointer, Pointer, std::size_t, Handle> copy{library, "cuMemcpyDtoDAsync_v2"};
  Function<Pointer, unsigned char, std::size_t, Handle> fill{library, "cuMemsetD8Async"};

  Function<Handle*, unsigned> create_stream{library, "cuStreamCreate"};
  Function<Handle> destroy_stream{library, "cuStreamDestroy_v2"};
  Function<Handle> synchronize_stream{library, "cuStreamSynchronize"};
  Function<Handle, Handle, unsigned> wait_on_stream{library, "cuStreamWaitEvent"};
  Function<Handle*, unsigned> create_event{library, "cuEventCreate"};
  Function<Handle> destroy_event{library, "cuEventDestroy_v2"};
  Function<Handle, Handle> record_event{library, "cuEventRecord"};
  Function<Handle> query_event{library, "cuEventQuery"};
  Function<Handle> synchronize_event{library, "cuEventSynchronize"};
};

}  // namespace ebbtide::cuda
