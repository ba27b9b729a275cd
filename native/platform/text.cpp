#include "platform/text.hpp"

#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <cstdio>
#include <cstring>

#include "platform/system.hpp"

namespace ebbtide {

Text& Text::operator<<(std::string_view words) {
  const std::size_t count = std::min(words.size(), buffer_.size() - 1 - length_);
  std::memcpy(&buffer_[length_], words.data(), count);
  length_ += count;
  return *this;
}

Text& Text::operator<<(std::uint64_t number) {
  std::array<char, 20> digits{};
  const char* end = std::to_chars(digits.begin(), digits.end(), number).ptr;
  return *this << std::string_view(digits.data(), end - digits.data());
}

Text& Text::operator<<(Bytes bytes) {
  if (bytes.count < kMiB) return *this << (bytes.count + kKiB - 1) / kKiB << " KiB";
  if (bytes.count < 10 * kGiB) return *this << (bytes.count + kMiB / 2) / kMiB << " MiB";
  return *this << bytes.count / kGiB << " GiB";
}

Text& Text::operator<<(Errno error) {
#if __GLIBC_PREREQ(2, 32)
  if (const char* words = strerrordesc_np(error.code)) return *this << words;
#else
  // Every later glibc keeps this table for what was built against it, as the wheels are.
  if (error.code > 0 && error.code < sys_nerr && sys_errlist[error.code] != nullptr) {
    return *this << sys_errlist[error.code];
  }
#endif
  return *this << "errno " << static_cast<std::uint64_t>(error.code);
}

void Text::print_line() {
  buffer_[length_] = '\n';
  sys::call(SYS_write, STDERR_FILENO, buffer_.data(), length_ + 1);
  buffer_[length_] = '\0';
}

}  // namespace ebbtide
