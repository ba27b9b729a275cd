// Subpages by guard markers (Linux 6.15). A split page is one shared mapping of a file in memory,
// and a marker in the page table makes each absent subpage fault. A subpage is written through the
// file before its marker is removed. Anonymous memory would show zeros in between.
//
// Markers cannot protect from writes alone, so only a whole page can be read-only.
#pragma once

#include "backend/subpage_backend.hpp"
#include "platform/descriptor.hpp"

namespace ebbtide {

class GuardSubpages final : public SubpageBackend {
 public:
  explicit GuardSubpages(Descriptor& file) : file_(file) {}
  // False if this machine cannot. The child of a fork calls it again.
  [[nodiscard]] bool open(Range space, std::size_t page_size);

  SubpageTraits traits() const override {
    // The overhead is the file's index of its pages.
    return {.overhead_bytes = 128, .opens_whole_page = true, .is_shared_memory = true};
  }
  Status open_page(Range page) override;
  void close_page(Range page) override { static_cast<void>(free_memory(page)); }
  Status install(Range run, const std::byte* from, Access access, std::size_t& installed) override;
  Status seal(Range page) override;
  Status seal_and_copy(Range run, Access access, std::byte* to) override;
  Status reopen(Range run, Access access) override;
  Status remove(Range run) override;

 private:
  bool works();
  Status check_ownership();
  Status free_memory(Range range);
  std::int64_t position(Range range) const {
    return static_cast<std::int64_t>(range.start - space_.start);
  }

  Descriptor& file_;
  FileIdentity identity_;
  Range space_;
  std::size_t page_size_ = 0;
};

}  // namespace ebbtide
