// A strict libascendcl.so. It reads structures by offset, not through ebbtide's declarations.
#include "machine.hpp"

using fake::machine;
using fake::require;
using std::size_t;

namespace {

constexpr int kRepeatedInit = 100002, kBadDevice = 107001, kNoContext = 107002;
constexpr int kUnsupported = 207000, kAllocationFailed = 207001;

bool initialised = false;
int contexts[] = {0, 1, 2, 3};
thread_local int* current = nullptr;

int current_device() {
  require(current != nullptr, "no context is current");
  return *current;
}

fake::Stream& stream(void* handle) { return machine.stream(handle, current_device()); }
fake::Address address(const void* pointer) { return reinterpret_cast<fake::Address>(pointer); }

void check(const void* properties) {
  // In order: no handle type, pinned, huge HBM pages, the device's number and "on a device". Four
  // bytes of padding follow, which are not compared, and then a reserved field.
  const int expected[] = {0, 0, 4, current_device(), 1, 0, 0, 0};
  const char* bytes = static_cast<const char*>(properties);
  require(std::memcmp(bytes, expected, 20) == 0 && std::memcmp(bytes + 24, expected + 6, 8) == 0,
          "the properties are wrong");
}

// Runs a call that tests cannot make fail, because it only releases or queries something.
template <class Body>
int call(Body body) {
  const fake::Locked locked(machine.lock);
  current_device();
  return fake::result_of<int>(body);
}

// Runs a call that a test can make fail.
template <class Body>
int fallible(Body body) {
  return call([] { return machine.should_fail(); }) != 0 ? kAllocationFailed : call(body);
}

}  // namespace

extern "C" {

int fake_current_device() { return current != nullptr ? *current : -1; }

// Only the first caller's configuration takes effect.
int aclInit(const char* configuration) {
  const bool repeated = initialised;
  if (!repeated) fake_set("configured", configuration != nullptr);
  initialised = true;
  return repeated ? kRepeatedInit : 0;
}

int aclrtGetDeviceCount(std::uint32_t* count) {
  require(initialised, "aclInit comes first");
  *count = fake_get("devices");
  return 0;
}

int aclrtSetDevice(std::int32_t device) {
  require(initialised, "aclInit comes first");
  if (device < 0 || device >= fake_get("devices")) return kBadDevice;
  current = &contexts[device];
  return 0;
}

int aclrtGetCurrentContext(void** context) {
  if (current == nullptr) return kNoContext;
  *context = current;
  return 0;
}

int aclrtSetCurrentContext(void* context) {
  require(context != nullptr, "a null context cannot be set");
  current = static_cast<int*>(context);
  return 0;
}

int aclrtSynchronizeDevice() {
  call([&] { ++machine["device_waits"]; });
  while (fake_get("device_waits_stall") != 0) usleep(1000);
  if (fake_get("device_waits_fail") != 0) return 507899;
  return call([&] { machine.finish_device(current_device()); });
}

int aclrtGetMemInfo(int kind, size_t* free, size_t* total) {
  require(kind == 1, "the memory asked about is not HBM");
  return fallible([&] {
    *free = machine.free_bytes(current_device());
    *total = 2 * machine["capacity"];
  });
}

#ifndef OLD_RELEASE
int aclrtMemGetAllocationGranularity(void* properties, int option, size_t* granularity) {
  return fallible([&] {
    check(properties);
    require(option == 0, "which granularity?");
    *granularity = machine.granularity();
  });
}
#endif

int aclrtReserveMemAddress(void** start, size_t size, size_t alignment, void* expected,
                           std::uint64_t flags) {
  return fallible([&] {
    require(size != 0 && alignment == 0 && expected == nullptr, "bad reservation");
    require(flags == 1, "huge pages need a reservation for huge pages");
    if (machine["virtual_memory"] == 0) return kUnsupported;
    *start = reinterpret_cast<void*>(machine.reserve(size, 0));
    return *start != nullptr ? 0 : kAllocationFailed;
  });
}

int aclrtReleaseMemAddress(void* start) {
  return call([&] { machine.unreserve(address(start)); });
}

int aclrtMallocPhysical(void** handle, size_t size, const void* properties, std::uint64_t flags) {
  return fallible([&] {
    check(properties);
    require(flags == 0, "aclrtMallocPhysical takes no flags");
    *handle = machine.create(current_device(), size);
    return *handle != nullptr ? 0 : kAllocationFailed;
  });
}

int aclrtFreePhysical(void* handle) {
  return call([&] { machine.release(handle); });
}

int aclrtMapMem(void* start, size_t size, size_t offset, void* handle, std::uint64_t flags) {
  return fallible([&] {
    require(offset == 0 && flags == 0, "aclrtMapMem takes no offset or flags");
    require(machine.memory(handle).mappings == 0, "nothing promises that memory can map twice");
    machine.map(address(start), size, machine.memory(handle));
    machine.permit(address(start), size, current_device());
  });
}

int aclrtUnmapMem(void* start) {
  return call([&] { machine.unmap(address(start)); });
}

int aclrtMallocHost(void** start, size_t size) {
  return fallible([&] { *start = machine.allocate_host(size); });
}

int aclrtFreeHost(void* start) {
  return call([&] { machine.free_host(start); });
}

int aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, void* handle) {
  require(size != 0 && size <= room, "the copy is empty, or exceeds its destination");
  require(kind >= 1 && kind <= 3, "some models cannot copy from host to host");
  require(kind != 3 || (address(to) | address(from)) % 64 == 0, "a device copy is 64-aligned");
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(
        on, {kind == 2 ? machine.on_host(to, size) : machine.on_device(address(to), size, on),
             kind == 1 ? machine.on_host(from, size) : machine.on_device(address(from), size, on)});
  });
}

int aclrtMemsetAsync(void* to, size_t room, std::int32_t value, size_t size, void* handle) {
  require(size != 0 && size <= room, "the fill is empty, or exceeds its destination");
  return fallible([&] {
    fake::Stream& on = stream(handle);
    machine.queue(on, {.to = machine.on_device(address(to), size, on), .value = value});
  });
}

int aclrtCreateStream(void** handle) {
  return fallible([&] { *handle = machine.create_stream(current_device()); });
}

int aclrtDestroyStream(void* handle) {
  require(handle != nullptr, "the default stream cannot be destroyed");
  return call([&] { machine.destroy_stream(stream(handle)); });
}

int aclrtSynchronizeStream(void* handle) {
  return call([&] { machine.finish({&stream(handle), stream(handle).queued}); });
}

int aclrtStreamWaitEvent(void* handle, void* event) {
  return fallible([&] { machine.queue(stream(handle), {.after = machine.event(event).point}); });
}

int aclrtCreateEventExWithFlag(void** event, std::uint32_t flags) {
  require((flags & 1) != 0, "streams cannot wait on this event");
  return fallible([&] { *event = machine.create_event(current_device()); });
}

int aclrtDestroyEvent(void* event) {
  return call([&] { machine.destroy_event(event); });
}

int aclrtRecordEvent(void* event, void* handle) {
  return fallible([&] { machine.record(machine.event(event), stream(handle)); });
}

int aclrtQueryEventStatus(void* event, int* status) {
  return call([&] { *status = machine.poll(machine.event(event)) ? 1 : 0; });
}

int aclrtSynchronizeEvent(void* event) {
  return call([&] { machine.finish(machine.event(event).point); });
}
}
