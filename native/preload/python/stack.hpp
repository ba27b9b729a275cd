// Reads a thread's Python frames straight from the interpreter's memory. This needs no GIL, takes
// no lock and allocates nothing. Faults must not be blocked.
//
// A thread that is inside malloc cannot change its own frames, and they keep their code objects
// alive. Another thread's can change or be unmapped at any time. So every read is guarded and
// bounded, and gives at worst a wrong line.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "base/units.hpp"

namespace ebbtide::preload {

struct PythonLayout;

// Null unless the program is a known version of CPython.
const PythonLayout* running_layout();

// The calling thread's PyThreadState. It is 0 outside CPython, in an unknown version of it, or on a
// thread that runs no Python.
Address python_thread();

// A copy of a str object's last code points, each `width` bytes wide.
struct PythonString {
  static constexpr std::size_t kMaxLength = 400;

  std::array<std::byte, kMaxLength * sizeof(char32_t)> bytes;
  std::size_t length = 0;
  std::size_t width = 1;

  char32_t operator[](std::size_t index) const;
};

class PythonFrame {
 public:
  static std::optional<PythonFrame> innermost(Address thread);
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
