// Releasing the GIL and taking it back, in a way that survives the interpreter's exit.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "platform/system.hpp"

namespace ebbtide::bindings {

// Runs a call that may take the GIL. At exit, Python ends a daemon thread that asks for the GIL by
// unwinding it, which would run our destructors without the GIL. Such a thread sleeps here instead,
// until the process ends.
template <class Call>
void sleep_if_exiting(Call call) {
  struct Guard {
    ~Guard() {
      while (!returned && std::uncaught_exceptions() == exceptions) sys::sleep(sys::kSecond);
    }
    int exceptions = std::uncaught_exceptions();
    bool returned = false;
  } guard;
  call();
  guard.returned = true;
}

// Runs a call into the device that may take long.
template <class Call>
auto without_gil(Call call) {
  PyThreadState* thread = PyEval_SaveThread();
  auto result = call();
  sleep_if_exiting([&] { PyEval_RestoreThread(thread); });
  return result;
}

// Does the same as a call guard of nanobind's, for calls that may throw.
struct WithoutGil {
  ~WithoutGil() {
    sleep_if_exiting([&] { PyEval_RestoreThread(thread); });
  }
  PyThreadState* thread = PyEval_SaveThread();
};

}  // namespace ebbtide::bindings
