// Every page's record, and the queues that link them. Only Pages uses it directly.
#pragma once

#include <array>
#include <span>

#include "pages/page.hpp"

namespace ebbtide {

class PageTable {
 public:
  [[nodiscard]] bool open(Range space, std::size_t page_size) {
    space_ = space;
    shift_ = std::countr_zero(page_size);
    return pages_.grow(space.size >> shift_);
  }

  std::size_t page_size() const { return std::size_t{1} << shift_; }
  PageIndex index(const Page& page) const { return &page - pages_.data(); }
  Address address(const Page& page) const {
    return space_.start + (std::size_t{index(page)} << shift_);
  }
  Range range(const Page& page) const { return {address(page), page_size()}; }
  Page& operator[](PageIndex index) { return pages_[index]; }
  Page& at(Address address) { return pages_[(address - space_.start) >> shift_]; }
  // Every page that the range touches.
  std::span<Page> under(Range range) {
    if (range.empty()) return {};
    return {&at(range.start), &at(range.end() - 1) + 1};
  }
  std::span<Page> first(PageIndex count) { return {pages_.data(), count}; }

  std::size_t size(Queue queue) const { return ends(queue).size; }
  Page* oldest(Queue queue) { return size(queue) == 0 ? nullptr : &pages_[ends(queue).oldest]; }
  Page* newer(const Page& page) {
    return index(page) == ends(page.queue_).newest ? nullptr : &pages_[page.newer_];
  }
  // Takes the page out of its queue and makes it the newest of `queue`.
  void move(Page& page, Queue queue);

 private:
  struct Ends {
    PageIndex oldest, newest;
    std::size_t size;
  };
  Ends& ends(Queue queue) { return queues_[static_cast<std::size_t>(queue)]; }
  const Ends& ends(Queue queue) const { return queues_[static_cast<std::size_t>(queue)]; }

  Range space_;
  int shift_ = 0;
  MappedArray<Page> pages_;
  std::array<Ends, static_cast<std::size_t>(Queue::kCount)> queues_{};
};

inline void PageTable::move(Page& page, Queue queue) {
  const PageIndex self = index(page);
  if (page.queue_ != Queue::kNone) {
    Ends& from = ends(page.queue_);
    (from.oldest == self ? from.oldest : pages_[page.older_].newer_) = page.newer_;
    (from.newest == self ? from.newest : pages_[page.newer_].older_) = page.older_;
    --from.size;
  }
  page.queue_ = queue;
  if (queue == Queue::kNone) return;
  Ends& to = ends(queue);
  (to.size == 0 ? to.oldest : pages_[to.newest].newer_) = self;
  page.older_ = to.newest;
  to.newest = self;
  ++to.size;
}

}  // namespace ebbtide
