#include "preload/memory/staging.hpp"

#include <algorithm>
#include <climits>
#include <cstring>
#include <span>

#include "preload/support/guarded_copy.hpp"

namespace ebbtide::preload {

std::byte* Staging::reserve(std::size_t size) {
  if (size > Scratch::kSize - used_ || scratch_.data() == nullptr) return nullptr;
  return scratch_.data() + std::exchange(used_, round_up(used_ + size, alignof(std::max_align_t)));
}

Address Staging::copy(Address start, std::size_t size) {
  std::byte* bytes = size <= Scratch::kSize ? reserve(2 * size) : nullptr;
  if (bytes == nullptr || !guarded_copy(bytes, bytes_at(start), size)) {
    pin(bytes_at(start), size);
    return start;
  }
  std::memcpy(bytes + size, bytes, size);
  copies_[count_++] = {start, bytes, size};
  return address_of(bytes);
}

// The kernel reads no more than PATH_MAX bytes of any string, whether they end it or not.
const char* Staging::add_path(const char* path) {
  if (!is_managed(path)) return path;
  constexpr std::size_t kStep = 128;  // aligned steps never reach into the next page
  char* bytes = reinterpret_cast<char*>(reserve(PATH_MAX + kStep));
  for (std::size_t done = 0; bytes != nullptr;) {
    const std::size_t size = kStep - address_of(path + done) % kStep;
    if (!guarded_copy(bytes + done, path + done, size)) break;
    if (std::memchr(bytes + done, 0, size) != nullptr || done + size >= PATH_MAX) return bytes;
    done += size;
  }
  pin(path, PATH_MAX);
  return path;
}

void Staging::pin(const void* start, std::size_t size) {
  if (!is_managed(start) || !guarded_load<char>(address_of(start))) return;
  // No call that comes here needs more of a buffer, whatever size it is given.
  constexpr std::size_t kEnough = 8 * kMiB;
  pins_.add(start, std::min(size, std::max(max_transfer_pin_bytes(), kEnough)));
}

// The rest of a copy may be of other objects, which other threads are changing.
bool Staging::copy_back() const {
  for (const Copy& copy : std::span(copies_.data(), count_)) {
    const std::byte *now = copy.bytes, *before = copy.bytes + copy.size;
    for (std::size_t start = 0; std::memcmp(now + start, before + start, copy.size - start) != 0;) {
      while (now[start] == before[start]) ++start;
      std::size_t end = start;
      while (end < copy.size && now[end] != before[end]) ++end;
      if (!guarded_copy(bytes_at(copy.original + start), now + start, end - start)) return false;
      start = end;
    }
  }
  return true;
}

}  // namespace ebbtide::preload
