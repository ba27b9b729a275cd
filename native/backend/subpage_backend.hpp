// Memory that can be mapped in *subpages*, smaller than a page.
//
// A *run* is one or more neighbouring subpages of one page. Any thread may call without a lock, but
// never two for the same subpage. All calls are signal-safe.
#pragma once

#include <cstdint>
#include <span>

#include "base/status.hpp"
#include "base/units.hpp"

namespace ebbtide {

enum class Access : std::uint8_t { kRead, kWrite, kNone };

struct SubpageTraits {
  std::size_t overhead_bytes;  // the kernel's own memory for each subpage
  // Whether each subpage can take a mapping. Otherwise only each split page does.
  bool takes_mappings = false;
  // Whether allowing writes to one subpage allows them to all of its page, from then on.
  bool opens_whole_page = false;
  bool is_shared_memory = false;  // as the kernel counts it
};

class SubpageBackend {
 public:
  virtual SubpageTraits traits() const = 0;

  // Readies an absent page. Every touch of it still faults, even if this fails.
  virtual Status open_page(Range page) = 0;
  // Call it once the page has been vacated.
  virtual void close_page(Range) {}

  // Fills absent subpages so that no thread sees part of one. `installed` is how many bytes that
  // worked for, even after a failure.
  virtual Status install(Range run, const std::byte* from, Access access,
                         std::size_t& installed) = 0;
  // Makes every write to the page fault, and perhaps every read. Where reads go on, a block that is
  // placed in a free page just then may show other bytes later, until it is written.
  virtual Status seal(Range page) = 0;
  // Seals resident subpages likewise, and then copies them. They have at most `access` now.
  virtual Status seal_and_copy(Range run, Access access, std::byte* to) = 0;
  // For resident subpages, sealed or not.
  virtual Status reopen(Range run, Access access) = 0;
  virtual Status remove(Range run) = 0;
  // A quicker way for many runs, where there is one. Returns how many, from the first, it removed.
  virtual std::size_t remove_together(std::span<const Range>) { return 0; }

 protected:
  ~SubpageBackend() = default;
};

}  // namespace ebbtide
