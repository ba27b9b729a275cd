// The parts of the Python module.
#pragma once

#include <nanobind/nanobind.h>

#include "base/status.hpp"

namespace ebbtide::bindings {

// Raises OSError for a failure.
inline void require(Status status) {
  if (status.ok()) return;
  errno = status.error != 0 ? status.error : ENOMEM;
  PyErr_SetFromErrno(PyExc_OSError);
  throw nanobind::python_error();
}

void bind_codecs(nanobind::module_& module);
void bind_subpages(nanobind::module_& module);
void bind_constants(nanobind::module_& module);
void bind_ledger(nanobind::module_& module);
void bind_journal(nanobind::module_& module);
void bind_simulation(nanobind::module_& module);

}  // namespace ebbtide::bindings
