// Remembers which Python line allocated each of the largest blocks. The pool lock guards it.
#pragma once

#include <array>

#include "ledger/layout.hpp"

namespace ebbtide::preload {

// It starts as all zeros, and so takes memory only for the entries that are used.
class BlockLines {
 public:
  // Of two blocks that hash alike, the larger is remembered.
  void add(Range block, const PythonLine& line) {
    const std::size_t index = index_of(block.start);
    if (block.size <= blocks_[index].size) return;
    blocks_[index] = block;
    lines_[index] = line;
  }
  void remove(Address start) {
    Range& block = blocks_[index_of(start)];
    if (block.start == start) block = {};
  }
  PythonLine find(Address start) const {
    return blocks_[index_of(start)].start == start ? lines_[index_of(start)] : PythonLine{};
  }

 private:
  static constexpr int kIndexBits = 8;
  static std::size_t index_of(Address start) {
    constexpr std::uint64_t kGoldenRatio = 0x9E37'79B9'7F4A'7C15;
    return start * kGoldenRatio >> (64 - kIndexBits);
  }

  std::array<Range, 1 << kIndexBits> blocks_{};
  std::array<PythonLine, 1 << kIndexBits> lines_{};
};

}  // namespace ebbtide::preload
