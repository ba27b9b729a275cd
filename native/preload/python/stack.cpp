#include "preload/python/stack.hpp"

#include <algorithm>
#include <bit>
#include <cstring>

#include "preload/python/layouts.hpp"
#include "preload/support/guarded_copy.hpp"

// The loader binds these if the program is CPython, and leaves them null otherwise.
// NOLINTBEGIN(readability-identifier-naming)
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] extern const unsigned long Py_Version;
[[gnu::weak]] extern const std::byte PyType_Type[];
[[gnu::weak]] extern const std::byte PyCode_Type[];
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] void* PyGILState_GetThisThreadState();
}
#pragma GCC visibility pop
// NOLINTEND(readability-identifier-naming)

namespace ebbtide::preload {
namespace {

constexpr int kFirstShimOwner = 3;  // from here up, a frame only marks a call from C
constexpr int kMaxShimsInARow = 64;
constexpr Address kReferenceTags = 3;
constexpr std::size_t kInstructionBytes = 2;
constexpr std::size_t kMaxLineTableBytes = 16 * kMiB;

// Zero if it cannot be read.
template <class T>
T read(Address address) {
  return guarded_load<T>(address).value_or(0);
}

template <class T>
T read_copy(const std::byte* copy, std::size_t offset) {
  T value;
  std::memcpy(&value, copy + offset, sizeof value);
  return value;
}

bool has_type(Address object, std::size_t object_head, const std::byte* type) {
  return read<Address>(object + object_head - sizeof(Address)) == address_of(type);
}

Address follow(Address object, std::size_t field) {
  return object != 0 ? read<Address>(object + field) : 0;
}

Address instruction_in_original(const PythonLayout& layout, Address code, const std::byte* head) {
  const auto instruction = read_copy<Address>(head, kFrameInstruction);
  if (layout.object_head != 32 || layout.minor_version < 14) return instruction;
  const auto index = read_copy<std::uint32_t>(head, kFrameCopyIndex);
  if (index == 0) return instruction;
  const Address original = code + layout.object_head + layout.code_bytecode;
  // Another thread may replace the list. A stale one gives at worst another line of this function.
  const Address copies = follow(original - sizeof(Address), 0);
  return instruction - follow(copies, kFirstCopy + index * sizeof(Address)) + original;
}

// co_linetable, as CPython's InternalDocs/code_objects.md sets it out.
class LineTable {
 public:
  explicit LineTable(Range bytes) : unread_(bytes) {}

  std::int64_t lines_before(std::size_t instruction) {
    std::int64_t lines = 0;
    for (std::size_t covered = 0; covered <= instruction && has_more();) {
      const unsigned first = take();
      covered += (first & 7) + 1;
      lines += line_change(first >> 3 & 15);
      while (has_more() && (chunk_[next_] & kStartsEntry) == 0) take();
    }
    return lines;
  }

 private:
  static constexpr unsigned kStartsEntry = 0x80, kContinues = 0x40;
  static constexpr unsigned kSameLine = 10, kNoColumns = 13, kLong = 14;

  std::int64_t line_change(unsigned form) {
    if (form >= kSameLine && form < kNoColumns) return form - kSameLine;
    if (form != kNoColumns && form != kLong) return 0;
    std::int64_t value = 0;
    for (int shift = 0; shift < 36 && has_more(); shift += 6) {
      const unsigned chunk = take();
      value |= std::int64_t{chunk % kContinues} << shift;
      if ((chunk & kContinues) == 0) break;
    }
    return value % 2 == 0 ? value / 2 : -(value / 2);
  }

  bool has_more() {
    if (next_ != end_) return true;
    next_ = 0;
    end_ = std::min(unread_.size, chunk_.size());
    if (!guarded_copy(chunk_.data(), bytes_at(unread_.start), end_)) end_ = 0;
    unread_ = {unread_.start + end_, unread_.size - end_};
    return end_ != 0;
  }
  unsigned take() { return chunk_[next_++]; }

  Range unread_;
  std::array<std::uint8_t, 256> chunk_{};
  std::size_t next_ = 0;
  std::size_t end_ = 0;
};

}  // namespace

const PythonLayout* running_layout() {
  if (sizeof(Address) != 8 || std::endian::native != std::endian::little) return nullptr;
  if (&Py_Version == nullptr || &PyCode_Type == nullptr || &Py_IsInitialized == nullptr) {
    return nullptr;
  }
  const bool is_final_release = (Py_Version >> 4 & 0xF) == 0xF;
  for (const PythonLayout& layout : kPythonLayouts) {
    if (is_final_release && Py_Version >> 16 == (0x300 | layout.minor_version) &&
        read_copy<Address>(PyType_Type, layout.object_head - sizeof(Address)) ==
            address_of(PyType_Type)) {
      return &layout;
    }
  }
  return nullptr;
}

Address python_thread() {
  if (running_layout() == nullptr || Py_IsInitialized() == 0) return 0;
  return address_of(PyGILState_GetThisThreadState());
}

char32_t PythonString::operator[](std::size_t index) const {
  if (width == 1) return read_copy<std::uint8_t>(bytes.data(), index);
  return width == 2 ? read_copy<char16_t>(bytes.data(), 2 * index)
                    : read_copy<char32_t>(bytes.data(), 4 * index);
}

std::optional<PythonFrame> PythonFrame::innermost(Address thread) {
  const PythonLayout* layout = running_layout();
  if (layout == nullptr || Py_IsInitialized() == 0) return std::nullopt;
  const Address frame = follow(thread, layout->thread_frame);
  return first_from(*layout, layout->in_cframe ? follow(frame, *layout->in_cframe) : frame);
}

std::optional<PythonFrame> PythonFrame::first_from(const PythonLayout& layout, Address frame) {
  std::array<std::byte, kFrameHeadBytes> copy{};
  const std::byte* head = copy.data();
  for (int skipped = 0; skipped < kMaxShimsInARow && frame != 0; ++skipped) {
    if (!guarded_copy(copy.data(), bytes_at(frame), copy.size())) break;
    frame = read_copy<Address>(head, layout.frame_previous);
    const Address code = read_copy<Address>(head, layout.frame_code) & ~kReferenceTags;
    if (read_copy<std::uint8_t>(head, layout.frame_owner) >= kFirstShimOwner || code == 0 ||
        !has_type(code, layout.object_head, PyCode_Type)) {
      continue;
    }
    // In 3.11 a frame is still linked while its code is being freed, which can run callbacks.
    if (layout.minor_version == 11 && read<std::int64_t>(code) <= 0) continue;
    return PythonFrame(layout, code, instruction_in_original(layout, code, head), frame);
  }
  return std::nullopt;
}

PythonString PythonFrame::file() const { return string_at(kCodeFile); }
PythonString PythonFrame::function() const { return string_at(kCodeQualifiedName); }

std::uint32_t PythonFrame::line() const {
  const Address body = code_ + layout_->object_head;
  const auto first_line = read<std::uint32_t>(body + layout_->code_first_line);
  const Range bytecode{body + layout_->code_bytecode, read<std::size_t>(body) * kInstructionBytes};
  if (!bytecode.contains(instruction_)) return first_line;  // the frame has not begun
  const Address table = read<Address>(body + kCodeLineTable) + layout_->object_head;
  LineTable lines({table + kBytesData, std::min(read<std::size_t>(table), kMaxLineTableBytes)});
  return first_line + lines.lines_before((instruction_ - bytecode.start) / kInstructionBytes);
}

PythonString PythonFrame::string_at(Address field) const {
  const Address body = read<Address>(code_ + layout_->object_head + field) + layout_->object_head;
  const unsigned state = read<std::uint32_t>(body + kStringState) >> layout_->kind_shift;
  const bool is_compact = (state & 8) != 0;
  const bool is_ascii = (state & 16) != 0;
  PythonString text;  // NOLINT(cppcoreguidelines-pro-type-member-init): `length` covers the bytes
  text.width = state & 7;
  // An instance of a subclass of str is not compact.
  if (!is_compact || !std::has_single_bit(text.width)) return text;
  const auto length = read<std::size_t>(body);
  const std::size_t kept = std::min(length, PythonString::kMaxLength);
  const Address data = body + (is_ascii ? layout_->ascii_data : layout_->compact_data);
  if (guarded_copy(text.bytes.data(), bytes_at(data + (length - kept) * text.width),
                   kept * text.width)) {
    text.length = kept;
  }
  return text;
}

}  // namespace ebbtide::preload
