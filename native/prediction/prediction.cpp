#include "prediction/prediction.hpp"

namespace ebbtide {

bool Prediction::open(Range space, std::size_t page_size) {
  space_ = space;
  smallest_ticking_ = smallest_ticking(page_size);
  return follower_.open(space, page_size);
}

void Prediction::start(bool tracing) {
  if (!journal_.is_open()) return;
  journal_.begin();
  journal_.record(EventKind::kStart, {static_cast<Address>(sys::process_id()),
                                      static_cast<std::size_t>(sys::parent_process_id())});
  journal_.record(EventKind::kSpace, space_);
  planner_knows_ticks_ = false;
  level_.store(tracing ? Level::kEverything : Level::kTicks, std::memory_order_release);
}

void Prediction::forget() {
  level_ = Level::kNothing;
  follower_.follow({});
  journal_.close();
}

void Prediction::record_allocation(Range block, std::uint32_t site) {
  if (!planner_knows_ticks_) {
    planner_knows_ticks_ = journal_.record(EventKind::kTicks, {0, follower_.ticks()});
  }
  if (!journal_.record(EventKind::kAllocate, block, site)) planner_knows_ticks_ = false;
  if (block.size >= smallest_ticking_) follower_.tick(block);
}

void Prediction::trace_site(std::uint32_t site, std::string_view text) {
  std::array<std::uint64_t, 2> words{};
  for (std::size_t at = 0; is_tracing() && at <= text.size(); at += sizeof words) {
    words = {};
    text.copy(reinterpret_cast<char*>(words.data()), sizeof words, at);
    journal_.record(EventKind::kSite, {words[0], words[1]}, site);
  }
}

bool Prediction::touched(EventKind kind, Address address, bool affects_trust) {
  if (!is_started()) return false;
  journal_.record(kind, {address, 0});
  if (const std::optional<Plan> plan = journal_.take_plan()) follower_.follow(*plan);
  return follower_.touched(address, affects_trust) && follower_.is_trusted();
}

}  // namespace ebbtide
