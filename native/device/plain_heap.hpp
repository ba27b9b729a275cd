// The pool over ordinary memory that the kernel alone pages: malloc's interface, for NumPy.
//
// Freed blocks keep their pages while a scope is open, which saves the next owner the cost of
// touching them first. Whatever the pool does not take goes to malloc. Thread-safe; one lock.
#pragma once

#include "platform/sync.hpp"
#include "pool/pool.hpp"

namespace ebbtide {

class PlainHeap {
 public:
  PlainHeap();
  PlainHeap(const PlainHeap&) = delete;
  PlainHeap& operator=(const PlainHeap&) = delete;
  ~PlainHeap();

  void* allocate(std::size_t size);
  void* allocate_zeros(std::size_t count, std::size_t each);
  void* reallocate(void* block, std::size_t size);
  void free(void* block);

  void count_scopes(int change);
  // Gives the whole pages of free ranges back to the system.
  void trim();

  void before_fork() { lock_.lock(); }
  void after_fork() { lock_.unlock(); }

 private:
  // `used` is the part that may hold old bytes.
  void* place(std::size_t size, Range& used);

  std::size_t largest_;
  Range space_;
  Mutex lock_;
  Pool pool_;
  Address high_water_;  // from here up all is zeros, and costs nothing
  int scopes_ = 0;
};

}  // namespace ebbtide
