// The native base classes of the library's Engine and Buffer. Python checks the arguments.
//
// The GIL guards this state. It comes before every lock of the device.
#pragma once

#include "bindings/device/lease.hpp"

namespace ebbtide::bindings {

struct Core {
  // Raises if the device is closed or forked. It returns a copy, since another thread may close it.
  std::shared_ptr<DeviceOwner> require_open() const;
  // Calls Python's Engine.refused(), which raises, or waits for what is in the way and returns.
  void handle_refusal(Outcome outcome, std::size_t request = 0) const;

  // Calls a method of Python's Engine.
  template <class... Arguments>
  void call_python(const char* method, const Arguments&... arguments) const {
    sleep_if_exiting([&] { self.attr(method)(arguments...); });
  }

  template <class Attempt>
  void retry_or_throw(Attempt attempt, std::size_t request = 0) const {
    for (Outcome outcome = attempt(); !outcome.ok(); outcome = attempt()) {
      handle_refusal(outcome, request);
    }
  }
  // Raises unless the outcome is ok. This is for calls that are not retried.
  void require(Outcome outcome) const {
    if (!outcome.ok()) handle_refusal(outcome);
  }

  std::shared_ptr<DeviceOwner> owner;
  nb::handle self;
};

void bind_core(nb::module_& module);
void bind_buffers(nb::module_& module);
void bind_staging(nb::module_& module);
void bind_numpy_pool(nb::module_& module);

}  // namespace ebbtide::bindings
