// Which page to evict, which to hide, and how far to read ahead.
//
// With a trusted plan, the victims are the pages whose next use is furthest away. Without one they
// are chosen by reuse distance, after the idea of LIRS. Suppose that a page comes back after a
// longer absence than that of the least recently used hot page. Keeping it would not have saved a
// read, so it goes on probation and is the next to go. A cyclic scan therefore keeps its resident
// part, where first-in first-out or least-recently-used would miss every page.
#pragma once

#include "pages/pages.hpp"
#include "policy/livelock_guard.hpp"
#include "policy/window.hpp"
#include "prediction/follower.hpp"

namespace ebbtide {

// `frames` is always the count of the process's frames that are not pinned.
class Replacement {
 public:
  Replacement(Pages& pages, Follower& follower, const LivelockGuard& guard)
      : pages_(pages), follower_(follower), guard_(guard) {}

  // Call this before the page is made accessible.
  void record_touch(Page& page, bool has_contents, std::size_t frames, bool is_sparse);
  void record_fetch(Page& page) const { page.history.fetched_at = clock_; }

  // How many pages after this one to read ahead, or before it if negative. It is zero unless the
  // page continues a run of touches.
  int read_ahead(const Page& page, std::size_t frames) const;
  // For a page that was read ahead, and is evicted untouched.
  void record_wrong_guess();
  // Whether a page that was read ahead has gone unused for this many touches of other pages.
  bool is_wrong_guess(const Page& page, std::size_t touches) const {
    return clock_ - page.history.fetched_at > touches;
  }
  bool was_just_touched(PageIndex index);
  // Both count touches.
  std::uint32_t clock() const { return clock_; }
  std::uint32_t longest_hot_absence() const {
    const Page* idlest = pages_.oldest(Queue::kHot);
    return idlest == nullptr ? 0 : age(*idlest);
  }

  // The oldest open page, if the window has no room for another.
  Page* next_to_hide();
  // Null if no page may be evicted. Only an urgent call gives up pages that were just read ahead.
  Page* victim(std::size_t frames, bool is_urgent);

 private:
  std::uint32_t age(const Page& page) const { return clock_ - page.history.touched_at; }
  static std::size_t probation_size(std::size_t frames) { return frames / 16 + 2; }
  bool deserves_to_stay(const Page& page, std::size_t frames);
  void extend_streak(Page& page);
  void choose_furthest(std::size_t frames);
  Page* oldest_unprotected(Queue queue);

  Pages& pages_;
  Follower& follower_;
  const LivelockGuard& guard_;
  Window window_;
  std::uint32_t clock_ = 1U << 20;  // counts touches, and starts high so that new pages look old
  int wrong_guesses_ = 0;           // a score, which rises if more than one guess in six is wrong
  std::uint32_t search_ = 0;        // counts the calls of choose_furthest()
};

}  // namespace ebbtide
