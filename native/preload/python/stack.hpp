// Reads the calling thread's Python frames straight from the interpreter's memory.
//
// A thread that is inside malloc cannot change its own frames, and they keep their code objects
// alive. So this needs no GIL, takes no lock and allocates nothing.
#pragma once

#include <cstdint>
#include <optional>

#include "base/units.hpp"

namespace ebbtide::preload {

struct PythonLayout;

// Null unless the program is a known version of CPython.
const PythonLayout* running_layout();

// A str object's code points, each `width` bytes wide.
struct PythonString {
  Address data = 0;
  std::size_t length = 0;
  std::size_t width = 1;

  char32_t operator[](std::size_t index) const;
};

class PythonFrame {
 public:
  // None outside CPython, in an unknown version of it, or on a thread that runs no Python.
  static std::optional<PythonFrame> innermost();
  std::optional<PythonFrame> caller() const { return first_from(*layout_, previous_); }

  PythonString file() const;
  PythonString function() const;
  std::uint32_t line() const;

 private:
  PythonFrame(const PythonLayout& layout, Address code, Address instruction, Address previous)
      : layout_(&layout), code_(code), instruction_(instruction), previous_(previous) {}
  static std::optional<PythonFrame> first_from(const PythonLayout& layout, Address frame);
  PythonString string_at(Address field) const;

  const PythonLayout* layout_;
  Address code_;
  Address instruction_;
  Address previous_;
};

}  // namespace ebbtide::preload
