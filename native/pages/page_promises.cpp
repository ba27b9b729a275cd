#include "pages/page_promises.hpp"

namespace ebbtide {

bool PagePromises::open(Range space, std::size_t page_size) {
  base_ = space.start;
  shift_ = std::countr_zero(page_size);
  return entries_.grow(space.size >> shift_);
}

void PagePromises::promise(Range range) {
  for (PageIndex page = page_at(range.start); page <= page_at(range.end() - 1); ++page) {
    if (entries_[page] == kNone) {
      count_pages(1);
      entries_[page] = kUnwritten;
    }
    if (entries_[page] == kUnwritten) replace_with_new_id(page, kUnwritten);
  }
}

// A page that is already live is left to the block that was there first.
void PagePromises::promise_when_written(Range range) {
  for (PageIndex page = page_at(range.start); page <= page_at(range.end() - 1); ++page) {
    if (!occupancy_.use(page).is_free()) continue;
    count_pages(1);
    entries_[page].store(kUnwritten, std::memory_order_release);
  }
}

void PagePromises::take_own_id(PageIndex page) {
  const std::uint32_t entry = entries_[page];
  if (entry == kNone) return;
  if (entry == kUnwritten || !account_.ledger().promised_page_is_private(entry - kFirstId)) {
    replace_with_new_id(page, entry);
  }
}

void PagePromises::replace_with_new_id(PageIndex page, std::uint32_t entry) {
  if (!account_.is_valid()) return;
  const std::optional<PromisedPage> id = account_.ledger().claim_promised_page(account_.index());
  if (!id) return;
  // Another thread may have freed the page, or given it an id.
  const bool replaced = entries_[page].compare_exchange_strong(entry, *id + kFirstId);
  release_id(replaced ? entry : *id + kFirstId);
}

void PagePromises::release_each_free(Range range) {
  for (PageIndex page = page_at(range.start); page <= page_at(range.end() - 1); ++page) {
    if (entries_[page] == kNone || !occupancy_.use(page).is_free()) continue;
    release_id(entries_[page].exchange(kNone));
    count_pages(-1);
  }
}

void PagePromises::release_id(std::uint32_t entry) {
  if (entry < kFirstId || !account_.is_valid()) return;
  account_.ledger().release_promised_page(account_.index(), entry - kFirstId);
}

void PagePromises::count_pages(std::int64_t change) {
  pages_in_use_.store(pages_in_use_.load(std::memory_order_relaxed) + change,
                      std::memory_order_relaxed);
}

}  // namespace ebbtide
