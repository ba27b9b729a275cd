// A process-wide object that is built on demand, and is not destroyed at exit: exit handlers and
// other threads use managed memory to the very end.
#pragma once

#include <cstddef>
#include <new>
#include <utility>

namespace ebbtide::preload {

// Reaching the object costs no check and no pointer, so the caller must know that it was built.
template <class T>
class Global {
 public:
  template <class... Arguments>
  T& construct(Arguments&&... arguments) {
    return *new (storage_) T(std::forward<Arguments>(arguments)...);
  }
  void destroy() { get().~T(); }
  T& get() { return *std::launder(reinterpret_cast<T*>(storage_)); }

 private:
  alignas(T) std::byte storage_[sizeof(T)]{};
};

}  // namespace ebbtide::preload
