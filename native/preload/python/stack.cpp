#include "preload/python/stack.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <span>

#include "platform/process.hpp"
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

template <class T>
T read(Address address) {
  T value;
  std::memcpy(&value, bytes_at(address), sizeof value);
  return value;
}

bool has_type(Address object, std::size_t object_head, const std::byte* type) {
  return read<Address>(object + object_head - sizeof(Address)) == address_of(type);
}

// In a forked child the answer may be a stale false, which only makes copies slower.
bool is_main_thread() {
  thread_local std::optional<bool> known;
  if (!known) known = sys::thread_id() == sys::process_id();
  return *known;
}

// The main thread unmaps the others' frames at exit while they still run, so those ask the kernel
// for the copy. Python stops counting as initialized before it does so.
bool copy_thread_state(Address from, void* to, std::size_t size) {
  if (is_main_thread()) {
    std::memcpy(to, bytes_at(from), size);
    return true;
  }
  // The kernel also refuses memory that is paged out, which only a touch brings back.
  const bool is_copied = sys::try_copy(to, from, size) ||
                         (Py_IsInitialized() != 0 && guarded_copy(to, bytes_at(from), size));
  return is_copied && Py_IsInitialized() != 0;
}

Address follow(Address object, std::size_t field) {
  Address target = 0;
  return object != 0 && copy_thread_state(object + field, &target, sizeof target) ? target : 0;
}

// `frame` is the address of a copy of the frame's head.
Address instruction_in_original(const PythonLayout& layout, Address code, Address frame) {
  const auto instruction = read<Address>(frame + kFrameInstruction);
  if (layout.object_head != 32 || layout.minor_version < 14) return instruction;
  const auto index = read<std::uint32_t>(frame + kFrameCopyIndex);
  if (index == 0) return instruction;
  const Address original = code + layout.object_head + layout.code_bytecode;
  // Another thread may replace the list. A stale one gives at worst another line of this function.
  const Address copies = follow(original - sizeof(Address), 0);
  return instruction - follow(copies, kFirstCopy + index * sizeof(Address)) + original;
}

// co_linetable, as CPython's InternalDocs/code_objects.md sets it out.
class LineTable {
 public:
  explicit LineTable(std::span<const std::uint8_t> bytes) : rest_(bytes) {}

  std::int64_t lines_before(std::size_t instruction) {
    std::int64_t lines = 0;
    for (std::size_t covered = 0; covered <= instruction && !rest_.empty();) {
      const unsigned first = take();
      covered += (first & 7) + 1;
      lines += line_change(first >> 3 & 15);
      while (!rest_.empty() && (rest_.front() & kStartsEntry) == 0) take();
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
    for (int shift = 0; shift < 36 && !rest_.empty(); shift += 6) {
      const unsigned chunk = take();
      value |= std::int64_t{chunk % kContinues} << shift;
      if ((chunk & kContinues) == 0) break;
    }
    return value % 2 == 0 ? value / 2 : -(value / 2);
  }

  unsigned take() {
    const unsigned byte = rest_.front();
    rest_ = rest_.subspan(1);
    return byte;
  }

  std::span<const std::uint8_t> rest_;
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
        has_type(address_of(PyType_Type), layout.object_head, PyType_Type)) {
      return &layout;
    }
  }
  return nullptr;
}

char32_t PythonString::operator[](std::size_t index) const {
  if (width == 1) return read<std::uint8_t>(data + index);
  return width == 2 ? read<char16_t>(data + 2 * index) : read<char32_t>(data + 4 * index);
}

std::optional<PythonFrame> PythonFrame::innermost() {
  const PythonLayout* layout = running_layout();
  if (layout == nullptr || Py_IsInitialized() == 0) return std::nullopt;
  const Address frame = follow(address_of(PyGILState_GetThisThreadState()), layout->thread_frame);
  return first_from(*layout, layout->in_cframe ? follow(frame, *layout->in_cframe) : frame);
}

std::optional<PythonFrame> PythonFrame::first_from(const PythonLayout& layout, Address frame) {
  std::array<std::byte, kFrameHeadBytes> copy{};
  const Address head = address_of(copy.data());
  for (int skipped = 0; skipped < kMaxShimsInARow && frame != 0; ++skipped) {
    if (!copy_thread_state(frame, copy.data(), copy.size())) break;
    frame = read<Address>(head + layout.frame_previous);
    const Address code = read<Address>(head + layout.frame_code) & ~kReferenceTags;
    if (read<std::uint8_t>(head + layout.frame_owner) >= kFirstShimOwner || code == 0 ||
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
  LineTable lines({reinterpret_cast<const std::uint8_t*>(bytes_at(table + kBytesData)),
                   read<std::size_t>(table)});
  return first_line + lines.lines_before((instruction_ - bytecode.start) / kInstructionBytes);
}

PythonString PythonFrame::string_at(Address field) const {
  const Address body = read<Address>(code_ + layout_->object_head + field) + layout_->object_head;
  const unsigned state = read<std::uint32_t>(body + kStringState) >> layout_->kind_shift;
  const bool is_compact = (state & 8) != 0;
  const bool is_ascii = (state & 16) != 0;
  if (!is_compact) return {};  // an instance of a subclass of str
  return {body + (is_ascii ? layout_->ascii_data : layout_->compact_data), read<std::size_t>(body),
          state & 7};
}

}  // namespace ebbtide::preload
