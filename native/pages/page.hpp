// What the engine knows of one page of the address space.
#pragma once

#include <atomic>
#include <cstdint>

#include "backend/backend.hpp"
#include "ledger/layout.hpp"
#include "pages/occupancy.hpp"

namespace ebbtide {

// Where a page's contents are when it has no frame.
struct Backing {
  enum class Kind : std::uint8_t {
    kNone,    // nowhere: any frame will do
    kZeros,   // nowhere: they are all zero
    kDisk,    // `place` is a slot
    kCache,   // `place` is an entry of the host cache
    kCaller,  // `place` is the caller's memory, `bytes` long
    kFile,    // `place` is the page itself, where the kernel has mapped `bytes` of a file
  };

  Kind kind;
  std::uint32_t life;  // the page's life in which this was true
  std::uint32_t checksum;
  std::uint32_t bytes;
  std::uint64_t place;

  // Somebody else's memory outlasts the page's lives, and its writes.
  bool is_borrowed() const { return kind == Kind::kCaller || kind == Kind::kFile; }
  bool needs_transfer() const {
    return kind == Kind::kDisk || kind == Kind::kCache || kind == Kind::kCaller;
  }
};

enum class State : std::uint8_t {
  kAbsent,    // no frame; a touch faults
  kLent,      // no frame; the kernel shows zeros or a file, read-only
  kAttached,  // its frame is behind it
  kHidden,    // its frame is behind it, yet a touch faults
  kParked,    // its frame holds its contents elsewhere; a touch faults, and costs no transfer
  kSplit,     // no frame; its home is a slot, and some of its pieces are in memory
  kForeign,   // handed to the kernel until it dies
};

// Each page is in at most one queue, oldest first.
enum class Queue : std::uint8_t {
  kNone,
  // With a frame of this process's own:
  kOpen,       // the program may be touching it unseen
  kHot,        // expected back soon
  kProbation,  // touched after so long that it is expected to stay away as long again
  kChosen,     // furthest from its next use in the plan
  kFetched,    // read ahead, and not touched yet
  kReady,      // evicted and clean: the frame is there for the taking
  kDead,
  kLeaving,  // to be evicted at once
  kPinned,
  // With a frame shared since a fork:
  kFrozen,
  // With no frame:
  kWanted,  // to be read ahead
  kLentZeros,
  kCount,
};

// All zero bytes is an absent page. Guarded by the residency lock.
struct Page {
  State state;
  Queue queue;
  bool busy;   // one thread works on it with the lock released; all others wait
  bool dirty;  // its frame differs from its home
  bool hot;
  std::uint8_t glances;        // how many touches in a row were in a hurry
  std::uint8_t tick, returns;  // when it was last opened, and how often in that tick
  bool missed_free;            // it was freed while busy or pinned, and must be looked at again
  bool noticed;                // a thread has counted its touch, and is bringing it in
  bool frozen;                 // its frame is `share`, and is read-only
  std::int8_t streak;          // how many neighbours were touched just before; negative: downwards
  std::atomic<bool> writable;  // attached for writing; may be read without the lock, as a hint
  std::atomic<bool> wired;     // pinned until it dies; may be read without the lock
  PageIndex older, newer;      // in its queue
  std::uint32_t pins;
  std::uint32_t version;  // changes with what is behind the page
  std::uint32_t stamp;    // the clock at its last touch
  std::uint32_t fetched_at;
  std::uint32_t crossed_off;  // in which search for victims
  std::uint32_t frame_life;   // while out of reach: the life in which its frame was last of use
  Frame frame;
  Share share;
  std::uint32_t split;
  Backing home;

  bool has_frame() const { return state == State::kAttached || is_out_of_reach(); }
  bool is_out_of_reach() const { return state == State::kHidden || state == State::kParked; }
};

}  // namespace ebbtide
