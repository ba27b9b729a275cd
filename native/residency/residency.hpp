// The residency engine: which pages have frames, within the budget.
//
// Locks, outermost first: the owner's pool lock, the residency lock, the tiers' bounce lock.
// The residency lock is never held across a transfer or a touch of the program's memory: a page is
// marked busy instead. No call here takes the pool lock or uses malloc, so all are safe in a signal
// handler, provided that every caller in a process that has such a handler blocks signals.
//
// A failed call loses no contents. Ranges lie within the backend's space.
#pragma once

#include <span>

#include "ledger/timing.hpp"
#include "pages/page_promises.hpp"
#include "policy/fault_rate.hpp"
#include "policy/replacement.hpp"
#include "prediction/prediction.hpp"
#include "residency/subpage_table.hpp"
#include "residency/tiers.hpp"

namespace ebbtide {

// The floor of a process that faults: one instruction can need four pages.
inline constexpr std::size_t kFloorFrames = 8;

struct ResidencyConfig {
  // Whether the program touches pages without pinning them. Then pages are hidden to see their
  // touches, and written behind so that a fault finds a frame ready.
  bool serves_faults = false;
  // Frames outside all pins that the process gets even if the budget has none left. In a crowd
  // it gets down to half as many.
  std::size_t floor = 0;
  // A cap on those frames, below the budget's.
  std::size_t ceiling = SIZE_MAX;
  Range host_cache;
  // Makes any touch outside a pin fatal, to check that pins are complete.
  bool parks_unpinned = false;
  // Whether the time between faults is the program's own, and so says how it uses its pages.
  bool times_faults = false;
  // The pieces of split pages: their size, and how many may be in memory. None: pages stay whole.
  std::size_t subpage_size = 4 * kKiB;
  std::size_t max_subpages = 0;
};

struct PinRequest {
  Range range;
  Access access;
};

// One for each thread that faults; zero at first.
struct FaultingThread {
  Address last_address;
  std::uint32_t last_version;
  FaultRate fault_rate;

  // For a touch that ought to succeed: whether it failed before, with nothing changed since.
  bool repeats(Address address, const Page& page) {
    const bool same_address = std::exchange(last_address, address) == address;
    return std::exchange(last_version, page.version) == page.version && same_address;
  }
};

struct ResidencyStats {
  std::size_t frame_bytes;  // all physical memory held
  std::size_t spare_bytes;  // the part of it that holds nothing live
  std::size_t pinned_bytes;
  std::size_t cached_bytes;
  std::uint64_t touches;
};

class Residency {
 public:
  Residency(Backend& backend, Ledger& ledger)
      : backend_(backend), account_(ledger), tiers_(backend, account_) {}
  Status open(const ResidencyConfig& config);

  Occupancy& occupancy() { return occupancy_; }
  PagePromises& promises() { return promises_; }  // opened by an owner that admits blocks
  Prediction& prediction() { return prediction_; }
  Row& row() const { return account_.row(); }
  Descriptor& spill_file() { return tiers_.store().file(); }
  ResidencyStats stats();
  // Null if the page table, its queues and the account agree; else what is wrong.
  const char* check();
  // From now on check() runs every so often, and `on_verdict` gets its result under the lock.
  void keep_checking(void (*on_verdict)(const char* fault));

  // Bringing pages in (access.cpp).

  // `access` is what the processor reported, if it can. Clears `served` if the fault is the
  // program's own.
  Status fault(Address address, std::optional<Access> access, FaultingThread& thread, bool& served);
  // All or nothing. Fails with kNoRoom, evicting nothing, if more than `limit` bytes would then
  // be pinned.
  Status pin(std::span<const PinRequest> requests, std::size_t limit = SIZE_MAX);
  void unpin(std::span<const PinRequest> requests);
  // Pins for writing until the pages die, after which the owner calls discard().
  Status wire(Range range);
  // Starts reading the range in. Never waits.
  void prefetch(Range range);
  // Without the lock. The first is only a hint, unless the range is pinned.
  bool is_writable(Range range);
  bool is_wired(Range range);
  bool has_wires() const { return wired_pages_.load(std::memory_order_relaxed) != 0; }

  // Seeing touches (watching.cpp).

  // Starts now, rather than at the first eviction.
  void watch();
  // Starts the prediction, with this process's journal in that file, or with a private one if
  // `path` is null. Tracing watches from the start.
  Status start_prediction(const char* path, bool tracing);
  // Without the lock. The last touch that needed the disk, if any has since the last call; else 0.
  Address take_last_read() { return last_read_at_.exchange(0, std::memory_order_relaxed); }

  // Changing what pages hold (contents.cpp). Unless said otherwise, ranges start on a page and
  // have their pages to themselves.

  // Any range. Whole pages become zeros that cost nothing until written.
  Status zero(Range range);
  // Forgets the contents and gives up the frames, homes and wires.
  Status discard(Range range);
  // `map()` has the kernel map a file over the discarded range, read-only, and returns a Status.
  template <class Map>
  Status adopt_mapping(Range range, Map map) {
    const Locked locked(lock_);
    EBBTIDE_TRY(empty_at_once(range));  // a neighbour's overrun may have brought a page in again
    EBBTIDE_TRY(map());
    lend_file(range);
    return {};
  }
  // The range's home is the caller's memory, from now until it is discarded.
  Status adopt(Range range, std::byte* home);
  // Any range. Copies dirty pages to their callers' memory.
  Status write_back(Range range);
  // Whether the page at this address is dirty, if it is pinned.
  std::optional<bool> is_dirty_if_pinned(Address address);
  // For an adopted page that the caller has pinned. A dirty one becomes writable. A clean one stays
  // as writable as it was, and the caller answers for the writes that then go unnoticed.
  Status set_dirty(Address address, bool dirty);
  // Any range. Evicts the pages that are not pinned, and waits for that.
  Status offload(Range range);
  // The same for every page with a frame of its own. A page that cannot be saved stays.
  void offload_all();
  // Any range. How much of it can be used without a transfer.
  std::size_t resident_bytes(Range range);
  // Whether the page at this address is still the kernel's mapping of a file.
  bool shows_file(Address address);

  // Keeping within the budget (upkeep.cpp).

  static constexpr int kIoThreads = 8;  // some are at checksums while the rest keep the disk busy
  // A mover's body: reads ahead, writes behind and sheds frames until stop_io_threads().
  void run_io_thread();
  void stop_io_threads();
  // Does the movers' work in the calling thread, until there is none.
  void do_background_work();
  bool needs_io_threads() const { return needs_io_threads_.load(std::memory_order_relaxed); }
  // Gives up what this process holds beyond its part. With `patient`, that goes on until the job
  // is within its budget, and includes waiting for the other processes to give up theirs.
  Status rebalance(bool patient);
  // Returns up to `bytes` of frames that hold nothing live to the system, and says how much.
  std::size_t release_spare(std::size_t bytes);
  void reap();

  // Staying within the kernel's limit on mappings (mappings.cpp).

  // As many as the frames, pieces and loans may be taking.
  std::size_t mappings();
  // From now on they take no more than this, unless the floor needs it.
  void limit_mappings(std::size_t most);
  // For when the kernel has none left. False if the engine has none to give up.
  bool give_up_mappings();

  // Forking (fork.cpp). The lock is held from the first call to the end of either of the others.

  // `copy_bytes` of the budget are set aside for what the child will copy. If this fails the child
  // must not go on; the parent can.
  Status before_fork(std::int64_t copy_bytes);
  void after_fork_in_parent();
  void after_fork_in_child();

 private:
  class Busy;
  class Stall;
  static constexpr int kAttempts = 3;  // at making room, before a failure is reported

  // check.cpp
  const char* find_fault();
  void check_if_due();

  // residency.cpp
  PageUse use(const Page& page) const { return occupancy_.use(table_.index(page)); }
  bool has_contents(const Page& page) const;
  bool is_garbage(const Page& page) const;
  std::size_t frames() const { return account_.frames(); }
  std::size_t spare_frames() const;
  // Those that the policy has a say over.
  std::size_t loose_frames() const { return frames() - credits_ - table_.size(Queue::kPinned); }
  void adjust_floor();
  void file(Page& page, Queue queue);
  void file_as_used(Page& page);
  void set_state(Page& page, State state, bool writable = false);
  void set_out_of_reach(Page& page, State state);
  void soil(Page& page);
  void wait_until_idle(Page& page);
  void wait_at_fork();
  void collect_frees();
  void recall_missed_free(Page& page);
  void add_pin(Page& page);
  void drop_pin(Page& page);
  void publish_pins();

  // access.cpp
  bool is_near_live_bytes(Address address);
  bool already_allows(const Page& page, std::optional<Access> access) const;
  Status serve(Page& page, Address address, std::optional<Access> access, FaultingThread& thread,
               bool& served);
  Status bring(Page& page, Access access);
  Status try_to_bring(Page& page, Access access);
  Status attach(Page& page, Access access);
  Status allow_writes(Page& page);
  bool lend_zeros(Page& page);
  Status fill(Page& page, std::optional<Frame> frame);
  Status copy_on_write(Page& page);

  // watching.cpp
  bool is_watching() const { return is_pressed_ || prediction_.is_tracing(); }
  void start_watching();
  void stop_watching_if_calm();
  void notice(Page& page, Address address, Access access, bool is_sparse);
  Status hide(Page& page);
  std::size_t pages_read_ahead() const;
  bool is_worth_reading(const Page& page) const;
  bool give_up_a_guess(std::size_t patience);
  void read_ahead_by_plan();
  void read_ahead_of(const Page& page);
  void want(Page& page);

  // splitting.cpp
  void note_pace(Page& page, Address address, bool is_sparse);
  void split_if_glanced(Page& page);
  Status fault_on_piece(Page& page, Address address, std::optional<Access> access,
                        FaultingThread& thread, bool& served);
  bool is_disk_tight() const;
  Range range_of(const Page& page, std::size_t piece) const;
  std::uint8_t run_before(Page& page, std::size_t index);
  Status load_piece(Page& page, std::uint32_t index, Access access);
  Status evict_piece(Page& page, std::uint32_t index);
  Status evict_oldest_piece(bool& progress);
  Status join(Page& page);
  Status join_all();
  Status drop_pieces(Page& page);
  void drop_pieces_if_dead(Page& page);
  std::size_t piece_capacity(std::size_t credits) const;
  std::size_t piece_limit() const;
  std::size_t max_credits() const;
  bool may_take_credit() const;
  void return_credit();
  Status make_room_for_piece();
  bool needs_room_for_pieces();
  bool pieces_should_yield() const;
  Status shed_pieces(bool& progress);

  // frames.cpp
  Status obtain_frame(Frame& frame);
  std::optional<Frame> take_spare_frame();
  std::optional<Frame> take_ready_frame();
  std::optional<Frame> frame_without_waiting();
  std::int64_t leeway() const;
  Status create_frame(Frame& frame, bool forced);
  void destroy_frame(Frame frame);
  Frame take_frame(Page& page);
  void keep_idle(Frame frame) { idle_[idle_count_++] = frame; }
  bool is_job_shrinking(ProgressWatch& watch) const;
  void wait_for_room();

  // eviction.cpp
  Page* choose_victim(bool desperate);
  Status park(Page& page);
  Status evict(Page& page);
  Status evict_frozen(Page& page);
  Status save_for_all_holders(Page& page);
  Status save(Page& page);
  bool reclaim_slot();
  Status withdraw_loan(Page& page);

  // full_disk.cpp
  bool relieve_full_disk(Status failure);
  void answer_full_disk();
  void drop_duplicate(Page& page);

  // contents.cpp
  Status empty(Page& page);
  Status empty_at_once(Range range);
  void lend_file(Range range);

  // mappings.cpp
  std::size_t mapped_units() const;
  std::int64_t units_left() const;
  Status shed_unit(bool& progress);
  bool retreat_from(Status failure);

  // upkeep.cpp
  void wake_io_thread();
  bool needs_cleaning() const;
  Status shed(bool& progress);
  Status settle_shares();
  bool move_something();

  // fork.cpp
  Status freeze(Page& page);
  bool thaw(Page& page);
  void drop_frozen_frame(Page& page);

  Backend& backend_;
  Account account_;
  Tiers tiers_;
  ResidencyConfig config_;
  Occupancy occupancy_;
  PagePromises promises_{account_, occupancy_};
  PageTable table_;
  PieceTable pieces_;
  Prediction prediction_;
  Policy policy_{table_, occupancy_, prediction_.follower()};

  Mutex lock_;
  Condition changed_;  // a page is no longer busy, or a fork has ended
  Condition work_;     // for the movers

  MappedArray<Frame> idle_;  // parked frames that belong to no page
  std::size_t idle_count_ = 0;
  std::size_t busy_pages_ = 0;
  std::size_t saving_ = 0;    // busy pages whose frames will be ready
  std::size_t seeking_ = 0;   // busy pages that still need a frame
  std::size_t fetching_ = 0;  // busy pages that a mover is reading ahead
  std::size_t pinned_pages_ = 0;
  std::size_t frozen_pages_ = 0;
  std::size_t floor_ = 0;
  std::atomic<std::size_t> wired_pages_{0};
  std::uint64_t touches_ = 0;
  std::int64_t share_changes_seen_ = 0;
  std::size_t stalled_threads_ = 0;
  sys::Nanoseconds stalled_since_ = 0;
  sys::Nanoseconds io_threads_rest_until_ = 0;
  sys::Nanoseconds next_wait_at_ = 0;  // after a wait for room that came to nothing
  std::atomic<bool> needs_io_threads_{false};
  sys::Nanoseconds last_pressure_ = 0;
  bool is_pressed_ = false;  // it has lately needed a victim
  bool has_evicted_ = false;
  bool forking_ = false;
  bool stopping_ = false;

  std::size_t max_units_ = INT32_MAX;
  std::size_t credits_ = 0;
  std::size_t resident_pieces_ = 0;
  std::size_t reads_since_piece_ = 0;  // of whole pages
  int hurried_reads_ = 0;              // lately
  bool clearing_pieces_ = false;
  std::atomic<Address> last_read_at_{0};
  RunningMedian move_time_;
  void (*on_verdict_)(const char*) = nullptr;
  std::size_t calls_since_check_ = 0;
};

// Claims a page for a scope in which the lock may be released.
class Residency::Busy {
 public:
  Busy(Residency& engine, Page& page) : engine_(engine), page_(page) {
    engine.table_.move(page, Queue::kNone);
    page.busy = true;
    ++engine.busy_pages_;
  }
  Busy(const Busy&) = delete;
  Busy& operator=(const Busy&) = delete;
  ~Busy() {
    page_.busy = false;
    --engine_.busy_pages_;
    engine_.recall_missed_free(page_);
    engine_.changed_.notify_all();
  }

 private:
  Residency& engine_;
  Page& page_;
};

// Counts the time in which at least one of the program's threads waits on paging.
class Residency::Stall {
 public:
  explicit Stall(Residency& engine) : engine_(engine) {
    if (engine.stalled_threads_++ == 0) engine.stalled_since_ = sys::now();
  }
  Stall(const Stall&) = delete;
  Stall& operator=(const Stall&) = delete;
  ~Stall() {
    if (--engine_.stalled_threads_ != 0 || !engine_.has_evicted_) return;
    engine_.account_.ledger().totals().stall_nanoseconds += sys::now() - engine_.stalled_since_;
  }

 private:
  Residency& engine_;
};

}  // namespace ebbtide
