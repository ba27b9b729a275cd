// Fixed-size records named by index, so that links survive the table's growth.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>

#include "platform/mapped_array.hpp"

namespace ebbtide::pool {

using RecordId = std::uint32_t;
inline constexpr RecordId kNone = 0;

// Record kNone is a blank that ends every list and tree. Spare records are chained by `next`.
template <class Record>
class RecordTable {
 public:
  // Makes `count` calls of take() safe. The only method that moves records.
  [[nodiscard]] bool reserve(std::size_t count) { return count <= spare_ || grow(count); }

  // The record holds whatever it held last.
  RecordId take() {
    --spare_;
    if (recycled_ == kNone) return ++last_touched_;
    const RecordId id = recycled_;
    recycled_ = records_[id].next;
    return id;
  }

  void give_back(RecordId id) {
    records_[id].next = recycled_;
    recycled_ = id;
    ++spare_;
  }

  Record& operator[](RecordId id) { return records_[id]; }
  const Record& operator[](RecordId id) const { return records_[id]; }

  std::size_t taken() const { return records_.size() == 0 ? 0 : records_.size() - 1 - spare_; }
  bool in_range(RecordId id) const { return id <= last_touched_; }
  std::size_t bytes() const { return records_.size() * sizeof(Record); }

 private:
  static constexpr std::size_t kFirstSize = 256;
  static constexpr std::size_t kMaxSize = std::numeric_limits<RecordId>::max();

  [[gnu::cold]] bool grow(std::size_t count) {
    const std::size_t in_use = taken() + 1;
    if (count > kMaxSize - in_use) return false;
    const std::size_t doubled = std::clamp(2 * records_.size(), kFirstSize, kMaxSize);
    if (!records_.grow(std::max(doubled, in_use + count))) return false;
    spare_ = records_.size() - in_use;
    return true;
  }

  MappedArray<Record> records_;
  std::size_t spare_ = 0;
  RecordId recycled_ = kNone;
  RecordId last_touched_ = kNone;
};

}  // namespace ebbtide::pool
