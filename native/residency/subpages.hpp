// Small pages, for where large ones thrash. A page may be *split* when it is evicted. Its subpages
// then come back, and leave again, by themselves. A run through them, a pin or a fork *joins* it.
// This class knows where each subpage's contents are. SubpageSaver and SubpageLoader move them.
//
// Invariants: a split page has a slot, which is private if any of its subpages is dirty. A subpage
// that can be written is dirty. A page with a subpage in transit is busy.
//
// Every call needs the residency lock unless it says otherwise, and none releases it.
#pragma once

#include "pages/pages.hpp"
#include "platform/checksum.hpp"
#include "residency/config.hpp"
#include "residency/subpage_table.hpp"
#include "storage/compressed_store.hpp"

namespace ebbtide {

class Subpages {
 public:
  Subpages(const ResidencyConfig& config, Pages& pages, DiskTier& disk, Backend& backend)
      : config_(config), pages_(pages), disk_(disk), backend_(backend) {}
  // False if pages cannot be split now. Nothing is set up until the first call.
  bool start();
  const char* check();

  // These need no lock, once started and for a busy page.
  SubpageBackend& method() const { return *method_; }
  const SubpageTraits& traits() const { return traits_; }
  std::size_t size() const { return size_; }
  Page& page_of(SubpageId id) { return pages_[table_.entry_of(id).page]; }
  Range range_of(SubpageId first, std::size_t count = 1);
  // The access that a resident subpage has, unless it is sealed.
  Access access_for(SubpageId id, bool is_dirty);

  SubpageTable& table() { return table_; }
  const CompressedStore& store() const { return store_; }
  SubpageId id_at(const Page& page, Address address) const;
  // The page that has this entry now, or null.
  Page* page_with(Split split);
  // It includes those that are being loaded.
  std::size_t resident() const { return resident_; }
  void count_loads(std::int64_t change) { resident_ += change; }
  std::size_t mapped_units() const { return traits_.takes_mappings ? resident_ : table_.splits(); }
  // The clock counts the subpages that have been loaded or stored.
  std::uint32_t age(const Subpage& subpage) const { return clock_ - subpage.stamp; }
  std::uint32_t clock() const { return clock_; }
  void advance_clock(std::size_t subpages) { clock_ += subpages; }
  // Returns how many there have been.
  std::uint32_t count_miss() { return ++misses_; }

  // Records that the item's contents are now where it says. `packed` is read for the store.
  void rehome(const SubpageBatch::Item& item, const std::byte* packed = nullptr);
  // For a clean subpage in the store.
  void forget_copy(SubpageId id) { leave_home(id); }
  // If the page has been freed since the last call, forgets the subpages that are out of memory.
  // Call it before any subpage enters or leaves memory, so that none of a new owner's is among
  // them.
  void forget_freed(Page& page);
  // For a backend that opens whole pages, and a page that is not busy.
  void allow_writes(Page& page);
  // For a resident subpage that is not in transit.
  Status reopen(SubpageId id, Access access);
  Status seal(Page& page);
  // For whole subpages of a page that is not busy. False if it cannot, as when the slot is shared.
  [[nodiscard]] bool zero(Page& page, Range range);
  // Takes a page with no subpage in transit to absent, and forgets what only its subpages held.
  Status drop(Page& page);
  void release_entry(Split split);

 private:
  void make_zeros(SubpageId id);
  void leave_home(SubpageId id);
  std::size_t count_writes_ahead(SubpageId id);

  const ResidencyConfig& config_;
  Pages& pages_;
  DiskTier& disk_;
  Backend& backend_;
  SubpageBackend* method_ = nullptr;
  SubpageTraits traits_{};
  std::size_t size_ = kChecksumBlock;
  SubpageTable table_;
  CompressedStore store_;
  std::size_t resident_ = 0;
  std::uint32_t clock_ = 0;
  std::uint32_t misses_ = 0;
};

}  // namespace ebbtide
