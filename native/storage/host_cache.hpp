// The tier in host memory. Once it is full, pages go past it to the disk, because a cache that
// pushed out its oldest entry would miss every page of a cyclic scan.
#pragma once

#include "storage/tier.hpp"

namespace ebbtide {

class HostCache final : public Tier {
 public:
  explicit HostCache(Backend& backend) : backend_(backend) {}
  // `memory` outlives the cache, and may be empty.
  [[nodiscard]] bool open(Range memory) {
    if (!free_entries_.grow(memory.size / backend_.page_size())) return false;
    for (std::size_t entry = free_entries_.size(); entry-- > 0;) {
      free_entries_[free_count_++] = memory.start + entry * backend_.page_size();
    }
    return true;
  }
  std::size_t used_bytes() const {
    return (free_entries_.size() - free_count_) * backend_.page_size();
  }

  bool reserve(Backing& backing) override {
    if (free_count_ == 0) return false;
    backing.kind = Backing::Kind::kCache;
    backing.place = free_entries_[--free_count_];
    backing.bytes = backend_.page_size();
    return true;
  }
  void release(const Backing& backing) override { free_entries_[free_count_++] = backing.place; }

  Status save(Frame frame, bool, Backing& backing) override {
    return backend_.copy_out(frame, 0, bytes_at(backing.place), backing.bytes);
  }
  Status load(Frame frame, const Backing& backing) override {
    return backend_.copy_in(frame, 0, bytes_at(backing.place), backing.bytes);
  }

 private:
  Backend& backend_;
  MappedArray<Address> free_entries_;
  std::size_t free_count_ = 0;
};

}  // namespace ebbtide
