// The native bases of the library's Engine and Buffer. Arguments are checked in Python.
#pragma once

#include "bindings/device/lease.hpp"

namespace ebbtide::bindings {

struct Core {
  // Raises if the device is closed. A copy, since another thread may close it meanwhile.
  std::shared_ptr<Tenancy> open() const;
  // Python's Engine.refused() raises, or waits for what is in the way and returns.
  void refused(Outcome outcome, std::size_t request = 0) const;

  // Calls a method of Python's Engine.
  template <class... Arguments>
  void ask(const char* method, const Arguments&... arguments) const {
    minding_exit([&] { self.attr(method)(arguments...); });
  }

  template <class Attempt>
  void insist(Attempt attempt, std::size_t request = 0) const {
    for (Outcome outcome = attempt(); !outcome.ok(); outcome = attempt()) refused(outcome, request);
  }
  // For calls that are made once.
  void require(Outcome outcome) const {
    if (!outcome.ok()) refused(outcome);
  }

  std::shared_ptr<Tenancy> tenancy;
  nb::handle self;
};

void bind_core(nb::module_& module);
void bind_buffers(nb::module_& module);
void bind_numpy_pool(nb::module_& module);

}  // namespace ebbtide::bindings
