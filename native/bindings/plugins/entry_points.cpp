// The C interface that PyTorch, torch_npu and MindSpore load. PyTorch does not check for null, so
// a failure is a C++ exception, which all three turn into a Python one.
#include "bindings/plugins/entry_points.hpp"

#include <array>

#include "bindings/plugins/torch_error.hpp"

namespace ebbtide::plugins {
namespace {

std::array<std::atomic<Allocator*>, 128> allocators;
std::atomic<Opener> open_device;

std::atomic<Allocator*>& slot(int index) {
  if (index < 0 || index >= std::ssize(allocators)) {
    throw Refused("ebbtide cannot serve device " + std::to_string(index));
  }
  return allocators[index];
}

Allocator& allocator_of(int index) {
  if (const Opener opener = open_device; slot(index) == nullptr && opener != nullptr) opener(index);
  if (slot(index) == nullptr) throw Refused("call ebbtide's install() before using its allocator");
  return *slot(index);
}

template <class Visit>
void for_each_allocator(Visit visit) {
  for (Allocator* allocator : allocators) {
    if (allocator != nullptr) visit(*allocator);
  }
}

}  // namespace

void set_opener(Opener opener) { open_device = opener; }

Allocator& attach(int index, std::shared_ptr<Device> device, std::string name) {
  std::atomic<Allocator*>& place = slot(index);
  place = new Allocator(std::move(device), std::move(name));
  return *place;
}

#pragma GCC visibility push(default)
extern "C" {

void* ebbtide_allocate(std::size_t size, int device, void* stream) {
  try {
    return bytes_at(allocator_of(device).allocate(size, address_of(stream)));
  } catch (const OutOfMemory& error) {
    throw_torch_out_of_memory(error.what());
    throw;
  }
}

// The frameworks' documentation shows three arguments; their code passes these four.
void ebbtide_free(void* pointer, std::size_t, int device, void*) {
  if (device < 0 || device >= std::ssize(allocators)) return;
  if (Allocator* allocator = allocators[device]) allocator->free(address_of(pointer));
}

void ebbtide_record_stream(void* pointer, void* stream) {
  for_each_allocator(
      [&](Allocator& each) { each.record_stream(address_of(pointer), address_of(stream)); });
}

// torch_npu passes a C++ object of its own as the stream, which is left unread.
void ebbtide_record_unknown_stream(void* pointer) {
  for_each_allocator(
      [&](Allocator& each) { each.record_stream(address_of(pointer), std::nullopt); });
}

// torch_npu passes a flag, which is left unread.
void ebbtide_empty_cache() {
  for_each_allocator([](Allocator& each) { each.empty_cache(); });
}
}
#pragma GCC visibility pop

}  // namespace ebbtide::plugins
