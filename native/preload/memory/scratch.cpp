#include "preload/memory/scratch.hpp"

#include <array>
#include <atomic>

#include "platform/memory.hpp"
#include "preload/support/finally.hpp"

namespace ebbtide::preload {
namespace {

// Keeping a few saves two system calls for each use.
constinit std::array<std::atomic<void*>, 16> idle{};

void* take() {
  for (std::atomic<void*>& entry : idle) {
    if (entry.load(std::memory_order_relaxed) == nullptr) continue;
    if (void* bytes = entry.exchange(nullptr)) return bytes;
  }
  return sys::map_private(Scratch::kSize);
}

}  // namespace

Scratch::~Scratch() {
  if (bytes_ != nullptr) pop_cleanup(&cleanup_, 1);
}

std::byte* Scratch::data() {
  if (bytes_ != nullptr) return bytes_;
  bytes_ = static_cast<std::byte*>(take());
  if (bytes_ != nullptr) push_cleanup(&cleanup_, give_back, bytes_);
  return bytes_;
}

void Scratch::give_back(void* bytes) {
  for (std::atomic<void*>& entry : idle) {
    void* none = nullptr;
    if (entry.compare_exchange_strong(none, bytes)) return;
  }
  sys::unmap(bytes, kSize);
}

}  // namespace ebbtide::preload
