// The module through which Python sets up and steers the frameworks' allocators.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "bindings/device/gil.hpp"
#include "bindings/plugins/entry_points.hpp"
#include "bindings/plugins/torch_error.hpp"

namespace nb = nanobind;

namespace ebbtide::plugins {
namespace {

using Addresses = const std::vector<Address>&;

// Like the allocators, this is never released.
nb::handle python_opener;

void open_from_python(int index) {
  const nb::gil_scoped_acquire locked;
  try {
    python_opener(index);
  } catch (const nb::python_error& error) {
    throw Refused(nb::str(error.value()).c_str());
  }
}

void translate(const std::exception_ptr& thrown, void*) {
  const auto raise = [](const char* type, const Refused& error) {
    PyErr_SetString(nb::module_::import_("ebbtide._base.errors").attr(type).ptr(), error.what());
  };
  try {
    std::rethrow_exception(thrown);
  } catch (const OutOfMemory& error) {
    raise("OutOfMemory", error);
  } catch (const Refused& error) {
    raise("Error", error);
  }
}

void bind(nb::module_& module) {
  const nb::call_guard<bindings::WithoutGil> unlocked;
  nb::register_exception_translator(translate);
  nb::set_leak_warnings(false);  // the allocators outlive the interpreter

  module.def("set_opener", [](nb::callable opener) {
    python_opener = opener.release();
    set_opener(open_from_python);
  });
  module.def("find_torch_out_of_memory", find_torch_out_of_memory);
  module.def(
      "attach",
      [](int index, const nb::capsule& core, std::string name) -> Allocator& {
        const auto* device = static_cast<std::shared_ptr<Device>*>(core.data("ebbtide.Device"));
        return attach(index, *device, std::move(name));
      },
      nb::rv_policy::reference);

  const nb::class_<OperatorPins> pins(module, "Pins");
  nb::class_<Allocator>(module, "Allocator")
      .def("allocate", &Allocator::allocate, unlocked)
      .def("free", &Allocator::free, unlocked)
      .def("expose", &Allocator::expose, unlocked)
      .def("empty_cache", &Allocator::empty_cache, unlocked)
      .def("admit_peer", &Allocator::admit_peer, unlocked)
      .def("forget_stream", &Allocator::forget_stream, unlocked)
      .def(
          "start_paging", [](Allocator& self, Addresses tensors) { self.start_paging(tensors); },
          unlocked)
      .def("stop_paging", &Allocator::stop_paging, unlocked)
      .def(
          "owns_any", [](Allocator& self, Addresses all) { return self.owns_any(all); }, unlocked)
      .def(
          "begin_operator",
          [](Allocator& self, Addresses reads, Addresses writes) {
            return self.begin_operator(reads, writes);
          },
          unlocked)
      .def(
          "end_operator",
          [](Allocator& self, const OperatorPins* pins, Addresses results, NativeStream stream) {
            self.end_operator(pins != nullptr ? *pins : OperatorPins{}, results, stream);
          },
          nb::arg().none(), nb::arg(), nb::arg(), unlocked);
}

}  // namespace
}  // namespace ebbtide::plugins

NB_MODULE(_plugins, module) { ebbtide::plugins::bind(module); }
