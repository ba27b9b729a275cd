// Every page's state, and the residency lock.
//
// Invariants: only this class changes a page's state, queue or dirtiness. A writable page is dirty
// and not fork-shared. A free that arrives while a page is busy or pinned is reported again later.
//
// Every call needs the lock unless it says otherwise. Only the waits release it.
#pragma once

#include <array>
#include <cassert>

#include "pages/page_promises.hpp"
#include "pages/page_table.hpp"
#include "platform/median.hpp"

namespace ebbtide {

// The queues whose pages the policy may choose to evict.
inline constexpr std::array kEvictableQueues{Queue::kOpen, Queue::kHot, Queue::kProbation,
                                             Queue::kChosen, Queue::kFetched};

struct PagesOptions {
  bool has_open_queue = false;  // the program touches attached pages without pinning them
  bool parks_unpinned = false;
  bool measures_move_time = false;
};

class Pages : private PageTable {
 public:
  class Busy;

  Pages(Backend& backend, Account& account) : backend_(backend), promises_(account, occupancy_) {}
  [[nodiscard]] bool open(PagesOptions options);
  // Null if the invariants hold, else what is wrong. No page may be busy.
  const char* check();

  Mutex& lock() { return lock_; }
  Occupancy& occupancy() { return occupancy_; }
  PagePromises& promises() { return promises_; }
  // The processor time that parking a frame takes.
  sys::Nanoseconds move_time() const { return move_time_.value(); }

  // Finding pages. These need no lock, but for the queues.
  using PageTable::address, PageTable::at, PageTable::index, PageTable::operator[],
      PageTable::page_size, PageTable::range, PageTable::under;
  using PageTable::newer, PageTable::oldest, PageTable::size;
  // `visit` may move the page that it is given to another queue.
  template <class Visit>
  void for_each_in(Queue queue, Visit visit) {
    for (Page* page = oldest(queue); page != nullptr;) visit(*std::exchange(page, newer(*page)));
  }

  // What a page holds.
  PageUse occupancy_of(const Page& page) const { return occupancy_.use(index(page)); }
  bool is_free(const Page& page) const { return occupancy_of(page).is_free(); }
  bool has_valid_backing(const Page& page) const;
  // Whether the page has been freed since the program could last reach its frame.
  bool frame_holds_freed_data(const Page& page) const;
  // Visits each page that has been freed since the last call, and that the engine may reclaim.
  template <class Visit>
  void collect_frees(Visit visit);

  // A page with a frame goes to the queue for fork-shared or pinned pages instead, if it is one.
  void enqueue(Page& page, Queue queue);
  void enqueue_as_used(Page& page);
  void dequeue(Page& page) { move(page, Queue::kNone); }

  // Changing state. If one fails, the page is as it was.
  void give_frame(Page& page, Frame frame);  // from absent to parked
  Frame take_frame(Page& page);              // from parked to absent
  Status attach(Page& page, Access access);  // from hidden or parked
  // Replaces what a lent or attached page shows with this writable frame, in one step.
  Status attach_copy(Page& page, Frame frame);
  Status protect(Page& page, Access access);
  Status hide(Page& page);
  Status park(Page& page);
  // From any state but parked to absent. A frame that was there must then be destroyed.
  Status vacate(Page& page);
  [[nodiscard]] bool lend_zeros(Page& page);
  Status withdraw_zeros(Page& page);
  void lend_file(Page& page, Range mapped);  // the caller has mapped the file there
  Status hand_to_kernel(Page& page);         // from a lent file to foreign
  void mark_split(Page& page, std::uint32_t split);
  void mark_subpages_changed(Page& page) { ++page.version_; }

  void mark_dirty(Page& page) { page.is_dirty_ = true; }
  void mark_clean(Page& page);
  // For a parked, clean page: its backing holds what its frame does.
  void record_backing_generation(Page& page) { page.backing.generation = page.frame_generation_; }
  void mark_fork_shared(Page& page, bool is_shared) { page.is_fork_shared_ = is_shared; }

  // Pins.
  void add_pin(Page& page);
  void drop_pin(Page& page);
  // Both return whether that changed anything. A wire counts as one pin.
  bool wire(Page& page);
  bool unwire(Page& page);
  std::size_t pinned_count() const { return pinned_count_; }
  bool has_wires() const { return wired_count_.load(std::memory_order_relaxed) != 0; }

  // Threads that work on different subpages of a split page can keep it busy together. The caller
  // announces the end.
  static bool can_share(const Page& page) {
    return !page.is_busy_ || (page.sharers_ != 0 && !page.is_awaited_);
  }
  void begin_sharing(Page& page) {
    if (page.sharers_++ == 0) begin_busy(page);
  }
  void end_sharing(Page& page) {
    if (--page.sharers_ == 0) end_busy(page);
  }

  // Waiting.
  std::size_t busy_count() const { return busy_count_; }
  void wait_for_change() { changed_.wait(lock_); }
  void announce_change() { changed_.notify_all(); }
  void wait_until_not_busy(const Page& page);
  void wait_until_none_busy();

  // A fork needs a moment with no busy page, so work that would make one busy waits for its end.
  void begin_fork();
  void end_fork();
  // In the child, where the threads that waited or held pins are gone.
  void forget_other_threads();
  bool is_forking() const { return is_forking_; }
  void wait_for_fork();
  void wait_until_usable(const Page& page);  // neither busy nor in a fork

 private:
  void begin_busy(Page& page);
  void end_busy(Page& page);
  void set_state(Page& page, State state, bool is_writable = false);
  void set_out_of_reach(Page& page, State state);
  void report_missed_free(Page& page);
  const char* check_queues(std::size_t queued);

  Backend& backend_;
  PagesOptions options_;
  Occupancy occupancy_;
  PagePromises promises_;
  Mutex lock_;
  Condition changed_;  // a page is no longer busy, or a fork or a transfer has ended
  std::size_t busy_count_ = 0;
  std::size_t pinned_count_ = 0;
  std::atomic<std::size_t> wired_count_{0};
  bool is_forking_ = false;
  RunningMedian move_time_;
};

// Claims a page for a scope in which the lock may be released. The page leaves its queue.
class Pages::Busy {
 public:
  Busy(Pages& pages, Page& page) : pages_(pages), page_(page) { pages.begin_busy(page); }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    pages_.end_busy(page_);
    pages_.announce_change();
  }

 private:
  Pages& pages_;
  Page& page_;
};

template <class Visit>
void Pages::collect_frees(Visit visit) {
  occupancy_.collect_frees([&](PageIndex index) {
    Page& page = (*this)[index];
    page.missed_free_ = page.is_busy_ || page.is_pinned();
    if (!page.missed_free_ && !page.backing.is_external()) visit(page);
  });
}

}  // namespace ebbtide
