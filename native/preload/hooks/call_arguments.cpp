#include "preload/hooks/call_arguments.hpp"

#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/uio.h>

#include <algorithm>
#include <climits>

#include "platform/memory.hpp"
#include "preload/engine/arena.hpp"
#include "preload/support/guarded_copy.hpp"

namespace ebbtide::preload {
namespace {

bool is_managed_word(long word) { return is_managed(bytes_at(word)); }

// The start of a structure of unknown layout. What cannot be read is zeros.
using Fields = std::array<long, 32>;

// What follows a structure on the stack is full of stale pointers. Some requests state the size of
// an int or a pointer by mistake.
std::size_t size_to_search(char letter, const Words& words) {
  const auto request = static_cast<unsigned>(words[1]);
  const bool is_stated =
      letter == 'r' && _IOC_DIR(request) != _IOC_NONE && _IOC_SIZE(request) > sizeof(void*);
  return is_stated ? std::min<std::size_t>(_IOC_SIZE(request), sizeof(Fields)) : sizeof(Fields);
}

Fields fields_at(Address start, std::size_t size) {
  // Most small values are numbers, and to try one as an address costs a fault.
  constexpr Address kLowestMapping = 64 * kKiB;
  Fields fields{};
  if (start >= kLowestMapping) std::ignore = guarded_copy(&fields, bytes_at(start), size);
  return fields;
}

// A buffer of unknown size usually lies next to its size.
std::size_t guess_size(std::span<const long> words, std::size_t index) {
  constexpr std::size_t kAtLeast = 16 * kKiB;
  std::size_t size = kAtLeast;
  for (const std::size_t near : {index - 1, index + 1}) {
    if (near < words.size() && words[near] > 0 && words[near] <= UINT32_MAX) {
      size = std::max<std::size_t>(size, words[near]);
    }
  }
  return size;
}

// These look as the kernel would, and leave it to refuse what they cannot read.

bool has_managed_buffers(Address list, std::size_t count) {
  if (is_managed(bytes_at(list))) return guarded_load<char>(list).has_value();
  bool found = false;
  for (std::size_t index = 0; index < count && count <= UIO_MAXIOV; ++index) {
    const std::optional<iovec> buffer = guarded_load<iovec>(list + index * sizeof(iovec));
    if (!buffer) return false;
    found |= is_managed(buffer->iov_base);
  }
  return found;
}

bool has_managed_parts(Address address) {
  const std::optional<msghdr> message = guarded_load<msghdr>(address);
  return message && (is_managed(bytes_at(address)) || is_managed(message->msg_name) ||
                     is_managed(message->msg_control) ||
                     has_managed_buffers(address_of(message->msg_iov), message->msg_iovlen));
}

bool has_managed_messages(Address list, unsigned count) {
  for (std::size_t index = 0; index < std::min<unsigned>(count, UIO_MAXIOV); ++index) {
    if (has_managed_parts(list + index * sizeof(mmsghdr))) return true;
  }
  return false;
}

bool argument_needs_preparing(char letter, std::size_t index, const Words& words) {
  const long word = words[index];
  if (letter == '.' || word == 0) return false;
  if (letter == 'm' || letter == 'M') return true;
  if (!has_joined()) return false;
  switch (letter) {
    case 'i': return has_managed_buffers(word, static_cast<unsigned>(words[index + 1]));
    case 'h': return has_managed_parts(word);
    case 'H': return has_managed_messages(word, words[index + 1]);
    case 'r':
    case 'x':
      return is_managed_word(word) ||
             std::ranges::any_of(fields_at(word, size_to_search(letter, words)), is_managed_word);
    default: return is_managed_word(word);
  }
}

std::size_t size_of(char letter, std::size_t index, const Words& words) {
  // Counts are ints, and the upper half of their register is undefined.
  const auto count = [&](int argument) -> std::size_t {
    return static_cast<std::uint32_t>(words[argument]);
  };
  switch (letter) {
    case 'p': return 256;
    case 'P': return kKiB;
    case 'l': return guarded_load<socklen_t>(words[index + 1]).value_or(0);
    case 'n': return round_up(count(0), CHAR_BIT * sizeof(long)) / CHAR_BIT;
    case 'q': return sizeof(long) + count(2);
    case 'v': return static_cast<std::size_t>(words[1]) / sys::page_size() + 1;
    default: break;
  }
  if (letter >= 'a') return 8 * count(letter - 'a');
  if (letter >= 'A') return 16 * count(letter - 'A');
  return words[letter - '0'];
}

}  // namespace

bool needs_preparing(std::string_view shape, const Words& words) {
  for (std::size_t index = 0; index < shape.size(); ++index) {
    if (argument_needs_preparing(shape[index], index, words)) return true;
  }
  return false;
}

bool is_transfer(std::string_view shape) {
  return shape.find_first_of("tihH") != std::string_view::npos;
}

CallArguments::CallArguments(std::string_view shape, const Words& given) : words_(given) {
  for (std::size_t index = 0; index < shape.size(); ++index) {
    if (argument_needs_preparing(shape[index], index, given)) {
      words_[index] = prepare(shape[index], index, given);
    }
  }
}

long CallArguments::prepare(char letter, std::size_t index, const Words& given) {
  const long word = given[index];
  switch (letter) {
    case 's': return sys::word(staging_.add_path(reinterpret_cast<const char*>(word)));
    case 'm': return sys::word(wait_with(word));
    case 'M':
      if (!guarded_copy(&mask_pair_, bytes_at(word), sizeof mask_pair_)) return word;
      if (mask_pair_.mask != 0) mask_pair_.mask = wait_with(mask_pair_.mask);
      return sys::word(&mask_pair_);
    case 'w':
    case 'W':
      wire_or_stop(bytes_at(word),
                   letter == 'w' ? sizeof(int) : std::min<std::size_t>(given[index + 1], kKiB),
                   "a thread's record");
      return word;
    default: break;
  }
  if (letter != '?' && letter != 'x' && letter != 'r') {
    return sys::word(staging_.add(bytes_at(word), size_of(letter, index, given)));
  }
  // A request is no size, though it looks like one. An array may follow the structure.
  constexpr std::size_t kForRequest = 64 * kKiB;
  staging_.pin(bytes_at(word), letter == 'r' ? kForRequest : guess_size(given, index));
  if (letter != '?') pin_pointed_to(word, size_to_search(letter, given));
  return word;
}

Address CallArguments::wait_with(Address mask) {
  sigset_t copy{};
  if (!guarded_copy(&copy, bytes_at(mask), sizeof(KernelMask))) return mask;
  return address_of(wait_mask_.emplace(&copy).get());
}

// Any field may only look like a pointer, so none is allowed to pin much.
void CallArguments::pin_pointed_to(Address start, std::size_t size) {
  const Fields fields = fields_at(start, size);
  for (std::size_t index = 0; index < fields.size(); ++index) {
    if (indirect_count_ == indirect_pins_.size() * Pins::kCapacity) return;
    if (!is_managed_word(fields[index]) || !guarded_load<char>(fields[index])) continue;
    indirect_pins_[indirect_count_++ / Pins::kCapacity].add(
        bytes_at(fields[index]), std::min(guess_size(fields, index), kMiB));
  }
}

}  // namespace ebbtide::preload
