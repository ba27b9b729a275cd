// What one process tells the planner, and what it hears back: a ring of events, and a plan.
// Neither side ever waits for the other, and either may die at any instruction.
#pragma once

#include <array>
#include <atomic>
#include <optional>

#include "base/status.hpp"
#include "platform/system.hpp"
#include "prediction/plan.hpp"

namespace ebbtide {

// The numbers are stored in traces.
enum class EventKind : std::uint8_t {
  kStart = 1,     // a new process; `address` is its id, and `size` its parent's
  kSpace = 2,     // the range that all its addresses lie in
  kAllocate = 3,  // `site` is where, or 0
  kFree = 4,
  kResize = 5,  // in place, to `size`
  kRead = 6,    // a touch of a page that was not open; `size` is 0
  kWrite = 7,
  kFirstWrite = 8,  // to a page that was open for reading
  kZero = 9,
  kDiscard = 10,
  kMapFile = 11,
  kTicks = 12,  // `size` ticks have passed; sent at first, and after a lost allocation
  kSite =
      13,     // `address` and `size` are the next 16 bytes of the text of `site`, which ends at a 0
  kEnd = 14,  // the process is gone; the launcher adds this
};

struct Event {
  std::uint64_t address;
  std::uint64_t size;
  std::uint64_t stamp;  // microseconds of the monotonic clock << 8 | kind
  std::uint32_t site;
  std::uint32_t sequence;  // its place in the ring, plus 1; written last

  EventKind kind() const { return static_cast<EventKind>(stamp & 0xFF); }
};

// Signal-safe. Any threads may record; one at a time makes each of the other calls.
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

  // The `index`th journal in a file.
  Status open(const char* path, std::size_t index);
  // For an engine whose planner is in the same process.
  Status open_private();
  void close();
  bool is_open() const { return shared_ != nullptr; }

  // The engine's side. It must be open.

  // Takes over from whichever process had it before.
  void begin();
  // False if the ring is full.
  bool record(EventKind kind, Range range, std::uint32_t site = 0);
  bool is_half_full() const { return unread() > kEvents / 2; }
  // Says that a plan would be of use.
  void want_plans(bool wanted);
  // A plan that has been offered since the last call. It lasts until the next is taken.
  std::optional<Plan> take_plan();

  // The planner's side.

  std::size_t unread() const;
  std::size_t drain(std::span<Event> into);
  std::uint64_t lost_events() const;
  bool wants_plan() const;
  // False if it is too long, or the last has not been taken yet.
  bool offer(const Plan& plan);

 private:
  struct Shared;
  Shared* shared_ = nullptr;
};

}  // namespace ebbtide
