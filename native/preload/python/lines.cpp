#include "preload/python/lines.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <functional>
#include <new>
#include <utility>

#include "platform/memory.hpp"
#include "platform/process.hpp"
#include "platform/sync.hpp"
#include "preload/python/stack.hpp"

namespace ebbtide::preload {
namespace {

constexpr int kMaxSearchDepth = 512;

// Text of a bounded length, in which a name that is too long keeps its end.
class SiteText {
 public:
  void add_frame(const PythonFrame& frame) {
    if (length_ != 0) put('\n');
    add_file(frame.file());
    put('\t');
    length_ = std::to_chars(&bytes_[length_], bytes_.end(), frame.line()).ptr - bytes_.data();
    put('\t');
    add_name(frame.function(), kFunctionBytes);
  }
  void add_file(const PythonString& file) { add_name(file, kFileBytes); }
  std::string_view view() const { return {bytes_.data(), length_}; }

 private:
  static constexpr std::size_t kFileBytes = PythonString::kMaxLength, kFunctionBytes = 96,
                               kOtherBytes = 16;

  static char32_t storable(char32_t letter) {
    const bool is_surrogate = letter >= 0xD800 && letter < 0xE000;
    return letter == 0 || letter == '\t' || letter == '\n' || is_surrogate ? 0xFFFD : letter;
  }
  static std::size_t utf8_size(char32_t letter) {
    return 1 + (letter >= 0x80) + (letter >= 0x800) + (letter >= 0x10000);
  }

  void add_name(const PythonString& name, std::size_t room) {
    std::size_t first = name.length;
    for (; first > 0 && utf8_size(storable(name[first - 1])) <= room; --first) {
      room -= utf8_size(storable(name[first - 1]));
    }
    for (std::size_t index = first; index < name.length; ++index) add_letter(storable(name[index]));
  }
  void add_letter(char32_t letter) {
    constexpr std::array<char32_t, 4> kLeads{0, 0xC0, 0xE0, 0xF0};
    std::size_t rest = utf8_size(letter) - 1;
    put(kLeads[rest] | letter >> (6 * rest));
    while (rest-- > 0) put(0x80 | (letter >> (6 * rest) & 0x3F));
  }
  void put(char32_t byte) { bytes_[length_++] = static_cast<char>(byte); }

  std::array<char, 2 * (kFileBytes + kFunctionBytes + kOtherBytes)> bytes_{};
  std::size_t length_ = 0;
};

bool is_library_file(std::string_view file) {
  constexpr std::array<std::string_view, 4> kFolders{"/lib/python3.", "/site-packages/",
                                                     "/dist-packages/", "/lib64/python3."};
  return file.starts_with("<frozen ") || std::ranges::any_of(kFolders, [&](auto folder) {
           return file.find(folder) != std::string_view::npos;
         });
}

bool is_library(const PythonFrame& frame) {
  const PythonString file = frame.file();
  if (file.width == 1) {
    return is_library_file({reinterpret_cast<const char*>(file.bytes.data()), file.length});
  }
  SiteText text;
  text.add_file(file);
  return is_library_file(text.view());
}

std::optional<PythonFrame> users_frame_above(const PythonFrame& start) {
  std::optional<PythonFrame> frame = start.caller();
  for (int depth = 0; frame && depth < kMaxSearchDepth; ++depth, frame = frame->caller()) {
    if (!is_library(*frame)) return frame;
  }
  return std::nullopt;
}

// Keyed by a hash of the text, not by code objects, whose addresses are reused.
class Sites {
 public:
  std::uint32_t number_of(std::string_view text, DefineSite define) {
    const std::uint64_t hash = std::hash<std::string_view>{}(text);
    const Locked locked(lock_);
    if (slots_ == nullptr) slots_ = static_cast<Slot*>(sys::map_private(kSlots * sizeof(Slot)));
    if (slots_ == nullptr) return 0;
    std::size_t index = hash % kSlots;
    while (slots_[index].site != 0 && slots_[index].hash != hash) index = (index + 1) % kSlots;
    if (slots_[index].site == 0 && count_ < kSlots / 2) {
      slots_[index] = {hash, ++count_};
      define(count_, text);
    }
    return slots_[index].site;
  }

  // The lock may belong to a thread that the fork left behind.
  void reset() {
    if (slots_ != nullptr) sys::unmap(slots_, kSlots * sizeof(Slot));
    new (this) Sites;
  }

 private:
  struct Slot {
    std::uint64_t hash;
    std::uint32_t site;
  };
  static constexpr std::size_t kSlots = 1 << 16;

  Mutex lock_;
  Slot* slots_ = nullptr;  // never unmapped at exit, when other threads still allocate
  std::uint32_t count_ = 0;
};

constinit Sites sites;

thread_local constinit Address own_python_thread = 0;
std::atomic<Address> main_python_thread{0};

SiteText site_of(const PythonFrame& innermost) {
  SiteText text;
  if (is_library(innermost)) {
    if (const std::optional<PythonFrame> users = users_frame_above(innermost)) {
      text.add_frame(*users);
    }
  }
  text.add_frame(innermost);
  return text;
}

}  // namespace

std::uint32_t current_site(DefineSite define) {
  const std::optional<PythonFrame> innermost = PythonFrame::innermost(python_thread());
  return innermost ? sites.number_of(site_of(*innermost).view(), define) : 0;
}

Address note_python_thread() {
  const Address thread = python_thread();
  if (std::exchange(own_python_thread, thread) != thread && sys::thread_id() == sys::process_id()) {
    main_python_thread = thread;
  }
  return thread;
}

Address noted_python_thread() {
  return own_python_thread != 0 ? own_python_thread : main_python_thread.load();
}

PythonLine users_line(Address thread) {
  PythonLine line{};
  if (const std::optional<PythonFrame> innermost = PythonFrame::innermost(thread)) {
    const SiteText site = site_of(*innermost);
    site.view().substr(0, site.view().find('\n')).copy(line.data(), line.size() - 1);
  }
  return line;
}

void forget_sites() {
  sites.reset();
  main_python_thread = own_python_thread;
}

}  // namespace ebbtide::preload
