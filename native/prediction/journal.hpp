// The memory that one process shares with the planner: a ring of events goes out, and plans come
// back. There are no locks. Neither side ever waits for the other, and either may die at any
// instruction.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "base/status.hpp"
#include "platform/system.hpp"
#include "prediction/plan.hpp"

namespace ebbtide {

// These numbers are stored in trace files, so they must not change.
enum class EventKind : std::uint8_t {
  kStart = 1,     // a new process; `address` is its id, and `size` its parent's
  kSpace = 2,     // the range that all its addresses lie in
  kAllocate = 3,  // `site` names the allocating line, or is 0
  kFree = 4,
  kResize = 5,  // in place, to `size`
  kRead = 6,    // a touch of an inaccessible page; `size` is 0
  kWrite = 7,
  kFirstWrite = 8,  // a write to a page that was read-only
  kZero = 9,
  kDiscard = 10,
  kMapFile = 11,
  kTicks = 12,  // `size` ticks have passed; sent at first, and after a lost allocation
  kSite = 13,   // `address` and `size` are the next 16 bytes of the 0-terminated text of `site`
  kEnd = 14,    // the process is gone; the launcher adds this
};

struct Event {
  std::uint64_t address;
  std::uint64_t size;
  std::uint64_t stamp;  // microseconds of the monotonic clock << 8 | kind
  std::uint32_t site;
  std::uint32_t sequence;  // its position in the ring, plus 1; written last

  EventKind kind() const { return static_cast<EventKind>(stamp & 0xFF); }
};

// Every call is signal-safe. Several threads may call record() at once, but each of the other calls
// takes one thread at a time.
class Journal {
 public:
  static constexpr std::size_t kEvents = 1 << 15;
  static constexpr std::size_t kMaxTicks = 1 << 16;
  static constexpr std::size_t kMaxUses = 1 << 19;
  static std::size_t file_bytes();

  Journal() = default;
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal() { close(); }

  // Maps journal number `index` of a file.
  Status open(const char* path, std::size_t index);
  // Maps a journal in private memory, for an engine whose planner is in the same process.
  Status open_private();
  void close();
  bool is_open() const { return shared_ != nullptr; }

  // The engine's side. The journal must be open.

  // Takes the journal over from whichever process had it before.
  void begin();
  // Returns false, and counts the event as lost, if the ring is full.
  bool record(EventKind kind, Range range, std::uint32_t site = 0);
  bool is_half_full() const { return unread() > kEvents / 2; }
  // Tells the planner whether a plan would be useful.
  void want_plans(bool wanted);
  // Returns the plan that was offered since the last call, if any. It is valid until the next plan
  // is taken.
  std::optional<Plan> take_plan();

  // The planner's side.

  std::size_t unread() const;
  std::size_t drain(std::span<Event> into);
  std::uint64_t lost_events() const;
  bool wants_plan() const;
  // Returns false if the plan is too long, or if the previous one has not been taken yet.
  bool offer(const Plan& plan);

 private:
  struct Shared;
  Shared* shared_ = nullptr;
};

}  // namespace ebbtide
