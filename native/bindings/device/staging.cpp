// A block of a device's staging memory, as a bytes-like object.
#include "bindings/device/core.hpp"

namespace ebbtide::bindings {
namespace {

struct Staging {
  Staging(const Core& core, std::size_t size) : owner(core.require_open()), size(size) {
    core.retry_or_throw([&]() -> Outcome { return owner->device->staging().allocate(size, block); },
                        size);
  }
  Staging(const Staging&) = delete;
  Staging& operator=(const Staging&) = delete;
  ~Staging() {
    if (!owner->device->is_forked()) owner->device->staging().free(block);
  }

  std::shared_ptr<DeviceOwner> owner;
  std::size_t size;
  Range block;
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
  const Staging& staging = *nb::inst_ptr<Staging>(self);
  return PyBuffer_FillInfo(view, self, bytes_at(staging.block.start), staging.size, 0, flags);
}

}  // namespace

void bind_staging(nb::module_& module) {
  static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)}, {}};
  nb::class_<Staging>(module, "Staging", nb::type_slots(slots))
      .def(nb::init<const Core&, std::size_t>());
}

}  // namespace ebbtide::bindings
