// Where 64-bit CPython keeps what PythonFrame reads: byte offsets, from each version's headers.
// tests/reports/test_python_lines.py checks a row against any interpreter named in TEST_PYTHONS.
#pragma once

#include <array>
#include <cstddef>
#include <optional>

namespace ebbtide::preload {

struct PythonLayout {
  unsigned minor_version;
  std::size_t object_head;  // sizeof(PyObject), which is 32 in a free-threaded build

  std::size_t thread_frame;              // PyThreadState's cframe or current_frame
  std::optional<std::size_t> in_cframe;  // _PyCFrame's current_frame

  // _PyInterpreterFrame
  std::size_t frame_code;
  std::size_t frame_previous;
  std::size_t frame_owner;

  // PyCodeObject, from the end of the object head
  std::size_t code_first_line;
  std::size_t code_bytecode;

  // PyASCIIObject, from the end of the object head
  std::size_t ascii_data;
  std::size_t compact_data;
  int kind_shift;  // within the state; the compact and ascii bits follow the kind's three
};

inline constexpr std::array<PythonLayout, 7> kPythonLayouts{{
    {11, 16, 56, 8, 32, 48, 69, 56, 168, 32, 56, 2},
    {12, 16, 56, 0, 0, 8, 70, 52, 176, 24, 40, 2},
    {13, 16, 72, std::nullopt, 0, 8, 70, 52, 184, 24, 40, 2},
    {13, 32, 72, std::nullopt, 0, 8, 70, 52, 184, 24, 40, 2},
    {14, 16, 72, std::nullopt, 0, 8, 74, 52, 192, 24, 40, 2},
    {14, 32, 72, std::nullopt, 0, 8, 78, 52, 200, 24, 40, 8},
    {15, 16, 72, std::nullopt, 0, 8, 74, 52, 192, 24, 40, 2},
}};

// The same in every row. Except for the first two, they count from the end of the object head.
inline constexpr std::size_t kFrameInstruction = 56;
inline constexpr std::size_t kFrameHeadBytes = 80;
inline constexpr std::size_t kCodeFile = 96;
inline constexpr std::size_t kCodeQualifiedName = 112;
inline constexpr std::size_t kCodeLineTable = 120;
inline constexpr std::size_t kBytesData = 16;
inline constexpr std::size_t kStringState = 16;

// From 3.14 on, each thread of a free-threaded build runs its own copy of the bytecode. The frame
// has an index into a list of them, and the list's address comes just before the original.
inline constexpr std::size_t kFrameCopyIndex = 72;
inline constexpr std::size_t kFirstCopy = 8;

}  // namespace ebbtide::preload
