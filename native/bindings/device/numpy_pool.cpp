// NumPy's allocation handler (NEP 49), declared here so that building needs no NumPy.
#include "bindings/device/core.hpp"
#include "device/plain_heap.hpp"

namespace ebbtide::bindings {
namespace {

struct Handler {
  char name[127];
  std::uint8_t version;
  void* context;
  void* (*malloc)(void*, std::size_t);
  void* (*calloc)(void*, std::size_t, std::size_t);
  void* (*realloc)(void*, void*, std::size_t);
  void (*free)(void*, void*, std::size_t);
};

constexpr std::size_t kSetHandlerSlot = 304;

// The heap is never destroyed, since arrays may be freed until the process ends.
PlainHeap& heap() {
  static PlainHeap* const instance = [] {
    pthread_atfork([] { heap().before_fork(); }, [] { heap().after_fork(); },
                   [] { heap().after_fork(); });
    return new PlainHeap;
  }();
  return *instance;
}

nb::capsule handler() {
  static const Handler instance{
      "ebbtide",
      1,
      nullptr,
      [](void*, std::size_t size) { return heap().allocate(size); },
      [](void*, std::size_t count, std::size_t each) { return heap().allocate_zeros(count, each); },
      [](void*, void* block, std::size_t size) { return heap().reallocate(block, size); },
      [](void*, void* block, std::size_t) { heap().free(block); }};
  return nb::capsule(&instance, "mem_handler");
}

// `api` is NumPy's table of C functions. Returns the former handler.
nb::object set_handler(const nb::capsule& api, nb::handle chosen) {
  using Set = PyObject* (*)(PyObject*);
  const auto set = reinterpret_cast<Set>(static_cast<void**>(api.data())[kSetHandlerSlot]);
  PyObject* former = set(chosen.ptr());
  if (former == nullptr) throw nb::python_error();
  return nb::steal(former);
}

}  // namespace

void bind_numpy_pool(nb::module_& module) {
  module.def("numpy_handler", handler);
  module.def("set_numpy_handler", set_handler);
  module.def("count_numpy_scopes", [](int change) { heap().count_scopes(change); });
  module.def("trim_numpy_pool", [] { heap().trim(); });
}

}  // namespace ebbtide::bindings
