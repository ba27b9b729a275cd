// An array in a private mapping: engine metadata never comes from malloc.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "platform/memory.hpp"

namespace ebbtide {

// Elements start as all-zero bytes, and cost memory only once written.
template <class T>
class MappedArray {
  static_assert(std::is_trivially_destructible_v<T>);

 public:
  constexpr MappedArray() = default;
  MappedArray(MappedArray&& other) noexcept { swap(other); }
  MappedArray& operator=(MappedArray&& other) noexcept {
    swap(other);
    return *this;
  }
  ~MappedArray() {
    if (data_ != nullptr) sys::unmap(data_, size_ * sizeof(T));
  }

  // Keeps the elements but moves them. False, with nothing changed, if the kernel refuses.
  [[nodiscard]] bool grow(std::size_t size) {
    if (size <= size_) return true;
    MappedArray larger;
    larger.data_ = static_cast<T*>(sys::map_private(size * sizeof(T)));
    if (larger.data_ == nullptr) return false;
    larger.size_ = size;
    if (size_ != 0) std::memcpy(static_cast<void*>(larger.data_), data_, size_ * sizeof(T));
    swap(larger);
    return true;
  }

  T& operator[](std::size_t index) { return data_[index]; }
  const T& operator[](std::size_t index) const { return data_[index]; }
  T* data() { return data_; }
  const T* data() const { return data_; }
  std::size_t size() const { return size_; }

 private:
  void swap(MappedArray& other) noexcept {
    std::swap(data_, other.data_);
    std::swap(size_, other.size_);
  }

  T* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace ebbtide
