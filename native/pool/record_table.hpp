// A table of fixed-size records. Links between them are indexes, which stay valid when the table
// grows. It has no lock.
#pragma once

#include <algorithm>
#include <cassert>
#include <cstdint>
#include <limits>

#include "platform/mapped_array.hpp"

namespace ebbtide::pool {

using RecordId = std::uint32_t;
inline constexpr RecordId kNone = 0;

// Record kNone is never handed out, and ends every list and tree. Unused records are chained
// through their `next` field.
template <class Record>
class RecordTable {
 public:
  // Makes `count` calls of take() safe. No other method moves the records.
  [[nodiscard]] bool reserve(std::size_t count) { return count <= spare_ || grow(count); }

  // The record is not cleared: it keeps its old contents.
  RecordId take() {
    assert(spare_ != 0);
    --spare_;
    if (recycled_ == kNone) return ++highest_used_;
    const RecordId id = recycled_;
    recycled_ = records_[id].next;
    return id;
  }

  void give_back(RecordId id) {
    assert(id != kNone && in_range(id));
    records_[id].next = recycled_;
    recycled_ = id;
    ++spare_;
  }

  Record& operator[](RecordId id) { return records_[id]; }
  const Record& operator[](RecordId id) const { return records_[id]; }

  std::size_t taken() const { return records_.size() == 0 ? 0 : records_.size() - 1 - spare_; }
  bool in_range(RecordId id) const { return id <= highest_used_; }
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
  RecordId highest_used_ = kNone;
};

}  // namespace ebbtide::pool
