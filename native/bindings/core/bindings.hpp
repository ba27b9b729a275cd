// The parts of the Python module.
#pragma once

#include <nanobind/nanobind.h>

namespace ebbtide::bindings {

void bind_ledger(nanobind::module_& module);

}  // namespace ebbtide::bindings
