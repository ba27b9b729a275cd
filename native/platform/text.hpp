// A line of text built without malloc or locale, so that a signal handler can write it.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace ebbtide {

struct Bytes {
  std::uint64_t count;
};
struct Errno {
  int code;
};

// What does not fit is cut off.
class Text {
 public:
  Text& operator<<(std::string_view words);
  Text& operator<<(std::uint64_t number);
  Text& operator<<(Bytes bytes);
  Text& operator<<(Errno error);

  const char* c_str() const { return buffer_.data(); }
  void print_line();

 private:
  std::array<char, 768> buffer_{};
  std::size_t length_ = 0;
};

}  // namespace ebbtide
