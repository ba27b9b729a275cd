// Subpages by userfaultfd. A split page is one anonymous mapping, in which the kernel fills and
// write-protects single base pages. This is the quickest way, but Docker refuses it.
#pragma once

#include "backend/subpage_backend.hpp"
#include "platform/async_io.hpp"

namespace ebbtide {

class UserfaultSubpages final : public SubpageBackend {
 public:
  explicit UserfaultSubpages(Descriptor& file) : file_(file) {}
  // False if this machine cannot. The child of a fork calls it again.
  [[nodiscard]] bool open();
  // Once the file is closed, the kernel shows zeros for absent subpages. So it is held open by
  // other means too, which is left until it is needed because it slows the process's exit.
  [[nodiscard]] bool secure() { return holder_.hold_open(file_); }

  SubpageTraits traits() const override { return {.overhead_bytes = 0}; }
  Status open_page(Range page) override;
  Status install(Range run, const std::byte* from, Access access, std::size_t& installed) override;
  Status seal(Range page) override { return reopen(page, Access::kRead); }
  Status seal_and_copy(Range run, Access access, std::byte* to) override;
  Status reopen(Range run, Access access) override;
  Status remove(Range run) override;
  std::size_t remove_together(std::span<const Range> runs) override;

 private:
  Descriptor& file_;
  AsyncIo holder_;
};

}  // namespace ebbtide
