// stdio passes large buffers straight to the kernel, by inner calls that no hook sees.
// Where those are trapped, they need no help from here.
#include <printf.h>

#include <cstdarg>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "preload/engine/arena.hpp"
#include "preload/hooks/exports.hpp"
#include "preload/memory/pins.hpp"
#include "preload/memory/transfer.hpp"
#include "preload/process/growth.hpp"
#include "preload/support/finally.hpp"
#include "preload/support/hook.hpp"

namespace ebbtide::preload {
namespace {

bool needs_help(const void* start) { return is_managed(start) && !pages_all_memory(); }

// Keeps the windows of one call together.
auto lock_stream(FILE* stream) {
  flockfile(stream);
  return Finally([stream] { funlockfile(stream); });
}

// For a loop over an array's items, a copy is far cheaper than a pin.
constexpr size_t kFewBytes = kKiB;

template <class Next>
size_t move_few(Next next, Direction direction, void* start, size_t size, FILE* stream) {
  std::array<std::byte, kFewBytes> copy;
  if (direction == Direction::kOut) std::memcpy(copy.data(), start, size);
  const size_t moved = next(copy.data(), 1, size, stream);
  if (direction == Direction::kIn) std::memcpy(start, copy.data(), moved);
  return moved;
}

template <class Next>
size_t move_in_windows(Next next, Direction direction, void* start, size_t each, size_t count,
                       FILE* stream) {
  size_t size = 0;
  if (!needs_help(start) || __builtin_mul_overflow(each, count, &size) || size == 0) {
    return next(start, each, count, stream);
  }
  if (size <= kFewBytes) return move_few(next, direction, start, size, stream) / each;
  const auto lock = lock_stream(stream);
  const auto call = [&](void* at, size_t part, size_t) {
    return static_cast<ssize_t>(next(at, 1, part, stream));
  };
  const ssize_t moved = transfer_buffer(-1, direction, start, size, call, Splitting::kFullStream);
  return moved < 0 ? 0 : moved / each;
}

template <class Next>
size_t move_items(Next next, Direction direction, void* start, size_t each, size_t count,
                  FILE* stream) {
  const int descriptor = stream->_fileno;  // fileno() would set errno for a stream in memory
  const Range buffer{address_of(start), each * count};
  Growth growth;
  if (direction == Direction::kOut) {
    growth = growth_of_write(descriptor, -1, buffer.size);
  } else if (!is_managed(start)) {
    growth = growth_of_read(descriptor, -1, buffer);
  }
  return with_claim(growth,
                    [&] { return move_in_windows(next, direction, start, each, count, stream); });
}

// In doubt this returns true, which only costs a copy.
bool prints_managed_text(const char* format, va_list arguments) {
  if (!has_joined() || pages_all_memory() || format == nullptr) return false;
  if (is_managed(format)) return true;
  if (std::strchr(format, 's') == nullptr) return false;
  std::array<int, 32> types{};
  const size_t count = parse_printf_format(format, types.size(), types.data());
  if (count > types.size()) return true;
  va_list rest;
  va_copy(rest, arguments);
  bool found = false;
  for (const int type : std::span(types.data(), count)) {
    if (type == (PA_DOUBLE | PA_FLAG_LONG_DOUBLE)) {  // NOLINT(bugprone-branch-clone)
      va_arg(rest, long double);
    } else if (type == PA_DOUBLE) {
      va_arg(rest, double);
    } else {
      found |= is_managed(va_arg(rest, void*)) && type == PA_STRING;
    }
  }
  va_end(rest);
  return found;
}

// Formats into libc's own memory, where faults are served, and hands that to `put`.
template <class Put>
int print_by_copy(const char* format, va_list arguments, Put put) {
  char* text = nullptr;
  const int length = vasprintf(&text, format, arguments);
  if (length < 0) return length;
  const bool complete = put(text, static_cast<size_t>(length));
  std::free(text);
  return complete ? length : -1;
}

int print_to_stream(FILE* stream, const char* format, va_list arguments) {
  return print_by_copy(format, arguments, [&](const char* text, size_t length) {
    return std::fwrite(text, 1, length, stream) == length;
  });
}

int print_to_descriptor(int descriptor, const char* format, va_list arguments) {
  return print_by_copy(format, arguments, [&](const char* text, size_t length) {
    for (size_t done = 0; done < length;) {
      const ssize_t moved = hook_write(descriptor, text + done, length - done);
      if (moved < 0) return false;
      done += moved;
    }
    return true;
  });
}

}  // namespace

#define HOOK_ITEMS(name, direction)                                            \
  HOOK(size_t, name, (void* start, size_t each, size_t count, FILE* stream)) { \
    return move_items(NEXT(name), direction, start, each, count, stream);      \
  }
HOOK_ITEMS(fread, Direction::kIn)
HOOK_ITEMS(fread_unlocked, Direction::kIn)
HOOK_ITEMS(fwrite, Direction::kOut)
HOOK_ITEMS(fwrite_unlocked, Direction::kOut)

#define HOOK_CHECKED_READ(name, plain)                                                          \
  HOOK(size_t, name, (void* start, size_t capacity, size_t each, size_t count, FILE* stream)) { \
    if (each != 0) checked(count, capacity / each);                                             \
    return hook_##plain(start, each, count, stream);                                            \
  }
HOOK_CHECKED_READ(__fread_chk, fread)
HOOK_CHECKED_READ(__fread_unlocked_chk, fread_unlocked)

#define HOOK_STRING(name)                                                               \
  HOOK(int, name, (const char* text, FILE* stream)) {                                   \
    if (!needs_help(text)) return NEXT(name)(text, stream);                             \
    const size_t length = std::strlen(text);                                            \
    return hook_fwrite(const_cast<char*>(text), 1, length, stream) == length ? 1 : EOF; \
  }
HOOK_STRING(fputs)
HOOK_STRING(fputs_unlocked)

HOOK(int, puts, (const char* text)) {
  if (!needs_help(text)) return NEXT(puts)(text);
  const auto lock = lock_stream(stdout);
  if (hook_fputs(text, stdout) == EOF || std::fputc('\n', stdout) == EOF) return EOF;
  return static_cast<int>(std::min<size_t>(std::strlen(text) + 1, INT32_MAX));
}

HOOK(int, vfprintf, (FILE * stream, const char* format, va_list arguments)) {
  if (prints_managed_text(format, arguments)) return print_to_stream(stream, format, arguments);
  return NEXT(vfprintf)(stream, format, arguments);
}
HOOK(int, __vfprintf_chk, (FILE * stream, int level, const char* format, va_list arguments)) {
  if (prints_managed_text(format, arguments)) return print_to_stream(stream, format, arguments);
  return NEXT(__vfprintf_chk)(stream, level, format, arguments);
}
HOOK(int, vdprintf, (int descriptor, const char* format, va_list arguments)) {
  if (!prints_managed_text(format, arguments)) return NEXT(vdprintf)(descriptor, format, arguments);
  return print_to_descriptor(descriptor, format, arguments);
}
HOOK(int, __vdprintf_chk, (int descriptor, int level, const char* format, va_list arguments)) {
  if (prints_managed_text(format, arguments)) {
    return print_to_descriptor(descriptor, format, arguments);
  }
  return NEXT(__vdprintf_chk)(descriptor, level, format, arguments);
}
HOOK(int, vprintf, (const char* format, va_list arguments)) {
  return hook_vfprintf(stdout, format, arguments);
}
HOOK(int, __vprintf_chk, (int level, const char* format, va_list arguments)) {
  return hook___vfprintf_chk(stdout, level, format, arguments);
}

#define HOOK_VARIADIC(name, parameters, call) \
  HOOK(int, name, parameters) {               \
    va_list arguments;                        \
    va_start(arguments, format);              \
    const int result = call;                  \
    va_end(arguments);                        \
    return result;                            \
  }
HOOK_VARIADIC(printf, (const char* format, ...), hook_vprintf(format, arguments))
HOOK_VARIADIC(fprintf, (FILE * to, const char* format, ...), hook_vfprintf(to, format, arguments))
HOOK_VARIADIC(dprintf, (int to, const char* format, ...), hook_vdprintf(to, format, arguments))
HOOK_VARIADIC(__printf_chk, (int level, const char* format, ...),
              hook___vprintf_chk(level, format, arguments))
HOOK_VARIADIC(__fprintf_chk, (FILE * to, int level, const char* format, ...),
              hook___vfprintf_chk(to, level, format, arguments))
HOOK_VARIADIC(__dprintf_chk, (int to, int level, const char* format, ...),
              hook___vdprintf_chk(to, level, format, arguments))

HOOK(int, setvbuf, (FILE * stream, char* buffer, int mode, size_t size)) {
  if (!needs_help(buffer)) return NEXT(setvbuf)(stream, buffer, mode, size);
  // A buffer too large to wire is left unused; stdio then allocates its own.
  return NEXT(setvbuf)(stream, wire(buffer, size, "setvbuf()") ? buffer : nullptr, mode, size);
}
HOOK(void, setbuffer, (FILE * stream, char* buffer, size_t size)) {
  hook_setvbuf(stream, buffer, buffer != nullptr ? _IOFBF : _IONBF, size);
}
HOOK(void, setbuf, (FILE * stream, char* buffer)) { hook_setbuffer(stream, buffer, BUFSIZ); }

}  // namespace ebbtide::preload
