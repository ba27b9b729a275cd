// Subpages as mappings of their own. This works on any kernel, but the kernel limits mappings.
#pragma once

#include "backend/subpage_backend.hpp"

namespace ebbtide {

class MappedSubpages final : public SubpageBackend {
 public:
  void bind_to(int numa_node) { numa_node_ = numa_node; }

  SubpageTraits traits() const override {
    // The overhead is the records of a mapping, and of the hole beside it.
    return {.overhead_bytes = 768, .takes_mappings = true};
  }
  Status open_page(Range) override { return {}; }
  Status install(Range run, const std::byte* from, Access access, std::size_t& installed) override;
  Status seal(Range page) override { return reopen(page, Access::kNone); }
  Status seal_and_copy(Range run, Access access, std::byte* to) override;
  Status reopen(Range run, Access access) override;
  Status remove(Range run) override;

 private:
  int numa_node_ = -1;
};

}  // namespace ebbtide
