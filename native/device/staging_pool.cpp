#include "device/staging_pool.hpp"

#include <algorithm>
#include <bit>
#include <cerrno>

#include "platform/memory.hpp"

namespace ebbtide {

Status StagingPool::allocate(std::size_t size, Range& block) {
  if (size > SIZE_MAX / 4) return {Failure::kMapping, ENOMEM};
  // Eight sizes for each doubling let similar requests share blocks, and waste an eighth at most.
  block.size = round_up(std::max<std::size_t>(size, 1),
                        std::max(std::bit_floor(size) / 8, sys::page_size()));
  const Locked locked(lock_);
  const auto after = idle_.upper_bound(block.size);
  if (after != idle_.begin() && std::prev(after)->first == block.size) {
    block.start = idle_.extract(std::prev(after)).mapped();  // the one that was freed last
    idle_bytes_ -= block.size;
  } else {
    const std::size_t used = used_bytes_ + block.size;
    shrink_idle_to(2 * std::max(peak_used_bytes_, used) - used);
    const auto ask_driver = [&] {
      const Unlocked unlocked(lock_);
      std::byte* memory = nullptr;
      const Status status = driver_.allocate_host(block.size, memory);
      block.start = address_of(memory);
      return status;
    };
    Status status = ask_driver();
    if (!status.ok() && shrink_idle_to(0) != 0) status = ask_driver();
    EBBTIDE_TRY(status);
  }
  used_bytes_ += block.size;
  peak_used_bytes_ = std::max(peak_used_bytes_, used_bytes_);
  return {};
}

void StagingPool::free(Range block) {
  const Locked locked(lock_);
  used_bytes_ -= block.size;
  idle_.emplace(block.size, block.start);
  idle_bytes_ += block.size;
  if (closed_) shrink_idle_to(0);
}

std::size_t StagingPool::trim() {
  const Locked locked(lock_);
  peak_used_bytes_ = used_bytes_;
  return shrink_idle_to(0);
}

void StagingPool::close() {
  const Locked locked(lock_);
  closed_ = true;
  shrink_idle_to(0);
}

std::size_t StagingPool::shrink_idle_to(std::size_t bytes) {
  std::size_t released = 0;
  while (idle_bytes_ > bytes) {
    const auto largest = idle_.extract(std::prev(idle_.end()));
    idle_bytes_ -= largest.key();
    released += largest.key();
    const Unlocked unlocked(lock_);
    driver_.free_host(bytes_at(largest.mapped()), largest.key());
  }
  return released;
}

}  // namespace ebbtide
