// Calls a pluggable allocator as PyTorch's CUDAPluggableAllocator.cpp and torch_npu's
// NPUPluggableAllocator.cpp do. Loaded ahead of PyTorch, it also takes over the allocation of CPU
// tensors, so that real operators run on the fake device's memory.
#include <cstdlib>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>

namespace {

// This has a destructor, so it is passed by hidden reference. A callee that took it for a handle
// would get the address of a temporary.
struct NpuStream {
  ~NpuStream() {}
  void* handle;
};

struct Allocation {
  std::size_t size;
  int device;
  void* stream;
};

void* (*allocate_function)(std::size_t, int, void*);
void (*free_function)(void*, std::size_t, int, void*);
void* record_stream_function;
void* reset_function;
std::size_t page = 1, padding = 0;

std::mutex lock;
auto& allocations = *new std::map<void*, Allocation>;
thread_local std::string failure;

void* allocate(std::size_t size, int device, void* stream) {
  void* pointer = allocate_function(size, device, stream);  // null is not checked for
  const std::lock_guard locked(lock);
  allocations.emplace(pointer, Allocation{size, device, stream});
  return pointer;
}

bool deallocate(void* pointer) {
  std::unique_lock locked(lock);
  const auto node = allocations.extract(pointer);
  locked.unlock();
  if (node.empty()) return false;
  free_function(pointer, node.mapped().size, node.mapped().device, node.mapped().stream);
  return true;
}

// Returns null, or the message that the framework would raise as a RuntimeError.
template <class Body>
const char* catch_message(Body body) {
  try {
    body();
    return nullptr;
  } catch (const std::exception& error) {
    return (failure = error.what()).c_str();
  }
}

}  // namespace

extern "C" {

void framework_set_functions(decltype(allocate_function) allocate, decltype(free_function) free) {
  allocate_function = allocate;
  free_function = free;
}
void framework_set_record_stream(void* function) { record_stream_function = function; }
void framework_set_page(int size, int padding_size) {
  page = size;
  padding = padding_size;
}
void framework_set_reset(void* function) { reset_function = function; }

const char* framework_allocate(std::size_t size, int device, void* stream, void** pointer) {
  return catch_message([&] { *pointer = allocate(size, device, stream); });
}

const char* framework_free(void* pointer) {
  return deallocate(pointer) ? nullptr : "Trying to free a pointer not allocated here";
}

const char* framework_record_stream(void* pointer, void* stream, bool is_npu) {
  return catch_message([&] {
    if (record_stream_function == nullptr) return;
    if (is_npu) {
      reinterpret_cast<void (*)(void*, NpuStream)>(record_stream_function)(pointer, {stream});
    } else {
      reinterpret_cast<void (*)(void*, void*)>(record_stream_function)(pointer, stream);
    }
  });
}

const char* framework_empty_cache(bool is_npu) {
  return catch_message([&] {
    if (reset_function == nullptr) return;
    if (is_npu) {
      reinterpret_cast<void (*)(bool)>(reset_function)(true);
    } else {
      reinterpret_cast<void (*)()>(reset_function)();
    }
  });
}
}

namespace c10 {

void* alloc_cpu(std::size_t size) {
  if (size == 0) return nullptr;
  if (allocate_function == nullptr) return std::aligned_alloc(64, (size + 63) / 64 * 64);
  // Each tensor gets whole pages, because otherwise a neighbour's pin could hide a missing one.
  return allocate((size + padding + page - 1) / page * page - padding, 0, nullptr);
}

void free_cpu(void* pointer) {
  if (!deallocate(pointer)) std::free(pointer);
}

}  // namespace c10
