// Which page to evict, and which to read ahead. It only reads and orders the page table.
//
// With a trusted plan, the victims are the pages whose next use is furthest away. Without one they
// are chosen by reuse distance, after the idea of LIRS. A page that comes back later than the least
// recently used hot page has been idle would not have been saved by keeping it, so it goes on
// probation and is the next to go. A cyclic scan therefore keeps its resident part, where first-in
// first-out or least-recently-used would miss every page.
#pragma once

#include "pages/page_table.hpp"
#include "policy/livelock_guard.hpp"
#include "policy/window.hpp"
#include "prediction/follower.hpp"

namespace ebbtide {

class Policy {
 public:
  Policy(PageTable& table, const Occupancy& occupancy, Follower& follower)
      : table_(table), occupancy_(occupancy), follower_(follower) {}

  // Notes a touch, before the page is brought in. `frames` is how many are not pinned.
  void touch(Page& page, bool has_contents, std::size_t frames, bool is_sparse);
  void stamp_fetched(Page& page) const { page.fetched_at = clock_; }

  // How many pages after this one to read ahead; negative: before it. Zero unless it continues a
  // run of touches.
  int read_ahead(const Page& page, std::size_t frames) const;
  // Whether a page that was read ahead has waited so long that the guess was wrong.
  bool is_stale(const Page& page, std::size_t touches) const {
    return clock_ - page.fetched_at > touches;
  }
  bool was_just_touched(PageIndex index);

  // The oldest open page, if the window has no room for another.
  Page* next_to_close();
  // Null if no page may be evicted. `desperate` gives up pages that were just read ahead.
  Page* victim(std::size_t frames, bool desperate);

  LivelockGuard& favour() { return favour_; }

 private:
  std::uint32_t age(const Page& page) const { return clock_ - page.stamp; }
  static std::size_t probation_size(std::size_t frames) { return frames / 16 + 2; }
  bool deserves_to_stay(const Page& page, std::size_t frames);
  void extend_streak(Page& page);
  void choose_furthest(std::size_t frames);
  Page* oldest_unfavoured(Queue queue);

  PageTable& table_;
  const Occupancy& occupancy_;
  Follower& follower_;
  LivelockGuard favour_;
  Window window_;
  std::uint32_t clock_ = 1U << 20;  // counts touches; a page never touched looks old
  std::uint32_t search_ = 0;        // counts the calls of choose_furthest()
};

}  // namespace ebbtide
