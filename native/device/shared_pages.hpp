// Finds the parts of adopted blocks that lie in shared pages. The device's lock guards it.
#pragma once

#include <cassert>
#include <memory>
#include <vector>

#include "device/shared_page.hpp"

namespace ebbtide {

// A range within one block. Only its ends can lie in shared pages.
struct SplitRange {
  std::vector<Part*> parts;
  Range rest;
};

class SharedPages {
 public:
  std::size_t size() const { return pages_.size(); }
  void add(std::unique_ptr<SharedPage> page) {
    const Address start = page->range().start;
    pages_.emplace(start, std::move(page));
  }
  std::unique_ptr<SharedPage> take(const SharedPage& page) {
    if (filling == &page) filling = nullptr;
    return std::move(pages_.extract(page.range().start).mapped());
  }

  Part* part_at(Address address) const {
    const auto after = pages_.upper_bound(address);
    return after == pages_.begin() ? nullptr : std::prev(after)->second->part_at(address);
  }
  SplitRange split(Range range) const {
    SplitRange split{{}, range};
    if (pages_.empty() || range.empty()) return split;
    if (Part* first = part_at(range.start)) {
      split.parts.push_back(first);
      split.rest = Range::between(first->place.end(), range.end());
    }
    if (Part* last = split.rest.empty() ? nullptr : part_at(range.end() - 1)) {
      split.parts.push_back(last);
      split.rest = Range::between(split.rest.start, last->place.start);
    }
    return split;
  }

  // Returns the parts that the requests touch.
  std::vector<std::pair<Part*, Access>> add_pins(std::span<const PinRequest> requests) {
    std::vector<std::pair<Part*, Access>> touched;
    for (const PinRequest& request : requests) {
      for (Part* part : split(request.range).parts) {
        ++part->pins;
        part->is_wanted = true;
        touched.emplace_back(part, request.access);
      }
    }
    return touched;
  }
  void remove_pins(std::span<const PinRequest> requests) {
    for (const PinRequest& request : requests) {
      for (Part* part : split(request.range).parts) {
        assert(part->pins != 0);
        --part->pins;
      }
    }
  }

  // Small blocks go into one page after another, since neighbours in time tend to be used together.
  SharedPage* filling = nullptr;

 private:
  std::map<Address, std::unique_ptr<SharedPage>> pages_;
};

}  // namespace ebbtide
