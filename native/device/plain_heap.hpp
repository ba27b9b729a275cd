// The pool behind malloc's interface, for NumPy. Its memory is ordinary: only the kernel pages it.
//
// Freed blocks keep their pages while a scope is open, which saves the next owner the cost of the
// first touch. Whatever the pool does not take goes to malloc. Every call is thread-safe, and none
// is signal-safe. No other lock is taken under this one.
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

  // Opens (+1) or closes (-1) a scope. Closing the last one trims the heap.
  void count_scopes(int change);
  // Gives the whole pages of free ranges back to the system.
  void trim();

  void before_fork() { lock_.lock(); }
  void after_fork() { lock_.unlock(); }

 private:
  // Returns null if malloc should serve the request. `used` is the part that may hold old bytes.
  void* place(std::size_t size, Range& used);

  std::size_t max_block_size_;
  Range space_;
  Mutex lock_;
  Pool pool_;
  // No block has reached this address, so all memory from here up is untouched zeros.
  Address high_water_;
  int scopes_ = 0;
};

}  // namespace ebbtide
