// What the engine knows about one page of the address space.
#pragma once

#include <atomic>
#include <bitset>
#include <cstdint>

#include "backend/backend.hpp"
#include "ledger/layout.hpp"
#include "pages/occupancy.hpp"

namespace ebbtide {

// How a page is stored in its slot.
enum class Encoding : std::uint8_t {
  kRaw,
  kRepeatedWord,  // the slot is reserved but not written, and the word is in the backing
  kLz4,
  kShuffledLz4,
  kZstd,
  kShuffledZstd,
};

// Where a page's contents are when it has no frame.
struct Backing {
  enum class Kind : std::uint8_t {
    kNone,    // the contents do not matter, so any frame will do
    kZeros,   // the contents are all zero
    kDisk,    // `place` is a slot of the spill file, of which a compressed page takes `bytes`
    kCache,   // `place` is the address of an entry of the host cache
    kCaller,  // `place` is the address of `bytes` of the caller's own memory
    kFile,    // `place` is the page's own address, where the kernel has mapped `bytes` of a file
  };

  Kind kind;
  std::uint32_t generation;  // if the page's generation has changed since, the copy is freed data
  std::uint32_t checksum;
  std::uint32_t bytes;
  std::uint64_t place;
  Encoding encoding = Encoding::kRaw;
  bool is_scattered = false;  // for kCaller: `place` is the address of a ScatteredMemory instead
  std::uint64_t repeated_word = 0;
  // For a slot: the equal parts of the page that have been zeroed since it was written.
  std::bitset<512> zeroed_parts{};

  // Memory that the engine does not own stays valid when the page is freed or written.
  bool is_external() const { return kind == Kind::kCaller || kind == Kind::kFile; }
  bool needs_transfer() const {
    return kind == Kind::kDisk || kind == Kind::kCache || kind == Kind::kCaller;
  }
};

// CONTRIBUTING.md has a diagram of the transitions.
enum class State : std::uint8_t {
  kAbsent,    // It has no frame, and a touch faults.
  kLent,      // It has no frame, and the kernel shows zeros or a file there, read-only.
  kAttached,  // Its frame is mapped at its address.
  kHidden,    // Its frame is mapped there with no access, so that the next touch is seen.
  kParked,    // Its frame is mapped elsewhere. A touch faults, but needs no transfer.
  kSplit,     // It has no frame. It has a slot, and each of its subpages has a home.
  kForeign,   // The kernel looks after it until it is freed.
};

// Each page is in at most one queue, oldest first.
enum class Queue : std::uint8_t {
  kNone,
  // These pages have a frame of this process's own.
  kOpen,        // The program can touch it without a fault.
  kHot,         // It is expected to be touched again soon.
  kProbation,   // It went long without a touch, and is expected to do so again.
  kChosen,      // The plan puts its next use furthest away.
  kFetched,     // It was read ahead, and has not been touched yet.
  kReady,       // It is evicted and clean, so its frame can be taken at once.
  kFree,        // It holds no live block.
  kOffloading,  // The caller has asked for its eviction, or for it to be saved.
  kPinned,
  // These pages have a frame that a fork has shared with other processes.
  kForkShared,
  // These pages have no frame.
  kRequested,  // It is to be read ahead.
  kLentZeros,
  kCount,
};

// What the policy remembers of a page's touches. Its clock counts the process's touches.
struct PageHistory {
  std::uint32_t touched_at;
  std::uint32_t fetched_at;
  std::uint32_t last_search_that_kept_it;  // the last search for victims that found it in the plan
  bool is_hot;
  std::uint8_t reads;         // of its present contents, with the suspect ones counted twice
  std::uint8_t wrong_splits;  // how often it was split, and then read through
  bool should_split;
  bool was_joined_for_walk;
  bool is_read_through;  // its last touch belongs to a run that has gone through a split page
  std::uint8_t tick;     // the allocation clock when it was last opened
  std::uint8_t returns;  // how often it was opened again within that tick
  std::int8_t streak;    // how many neighbours were touched just before it; negative for downwards
  bool is_touch_recorded;  // a thread has recorded its fault, and is making the page accessible
  std::uint8_t inquiry;    // the number of the last one that counted it
};

// All zero bytes is an absent page. The residency lock guards it, and only Pages changes the
// private fields.
class Page {
 public:
  State state() const { return state_; }
  Queue queue() const { return queue_; }
  bool has_frame() const { return state_ == State::kAttached || is_out_of_reach(); }
  bool is_out_of_reach() const { return state_ == State::kHidden || state_ == State::kParked; }
  Frame frame() const { return frame_; }
  // A thread is working on it with the lock released, and others must wait. See also can_share().
  bool is_busy() const { return is_busy_; }
  // Its frame differs from its backing.
  bool is_dirty() const { return is_dirty_; }
  // Its frame is read-only, and `share` is its id in the ledger.
  bool is_fork_shared() const { return is_fork_shared_; }
  bool is_pinned() const { return pins_ != 0; }
  // Changes whenever what is mapped at the page does.
  std::uint32_t version() const { return version_; }

  // These two may be read without the lock. The first is then only a hint, unless it is pinned.
  bool is_writable() const { return is_writable_.load(std::memory_order_relaxed); }
  bool is_wired() const { return is_wired_; }  // pinned until it is freed

  Backing backing;
  PageHistory history;
  Share share;
  std::uint32_t split_index;  // its entry in the table of subpages
  bool stays_once_saved;      // this counts only in Queue::kOffloading

 private:
  friend class Pages;
  friend class PageTable;

  State state_;
  Queue queue_;
  bool is_busy_;
  mutable bool is_awaited_;  // a thread waits for it to stop being busy
  bool is_dirty_;
  bool is_fork_shared_;
  bool missed_free_;  // it was freed while busy or pinned, and must be looked at again
  std::atomic<bool> is_writable_;
  std::atomic<bool> is_wired_;
  PageIndex older_, newer_;  // its neighbours in its queue
  std::uint32_t pins_;
  std::uint32_t sharers_;
  std::uint32_t version_;
  // The generation when it was hidden or parked. If that has changed, the frame holds freed data.
  std::uint32_t frame_generation_;
  Frame frame_;
};

}  // namespace ebbtide
