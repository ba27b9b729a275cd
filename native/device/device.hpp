// The library's door to the pool and the residency engine, for any driver.
//
// Allocating takes addresses only; a pin gives them memory. Nothing may touch a block outside a
// pin, and work on a stream needs a pin that ends with unpin_after(). So an allocator for a
// framework, which never says what it touches, is allocate() and pin(), and later unpin_after() and
// free(). A freed block is reused at once by its own stream.
//
// Every call is thread-safe, and none is signal-safe. Locks, outermost first: the device's, the
// residency lock, the driver's. The first is not held while waiting for a stream, nor for a
// transfer except in zero_idle(). In a forked child every call refuses, and the device must not be
// destroyed.
#pragma once

#include <pthread.h>

#include <map>
#include <vector>

#include "device/timeline.hpp"
#include "device/types.hpp"
#include "pool/pool.hpp"

namespace ebbtide {

class Device final : private PoolOwner {
 public:
  explicit Device(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {}
  ~Device();

  // Opening and closing (device.cpp).

  // Once, before any other call.
  Status open(const DeviceConfig& config);
  // Waits for calls under way and for the streams, and gives up the lower tiers. Pinned pages stay
  // as they are. From then on only unpinning, writing back and freeing work.
  void close();
  bool is_forked() const { return is_original_.size() != 0 && !is_original_[0]; }

  Driver& driver() { return *driver_; }
  Residency& residency() { return *residency_; }
  std::size_t budget() const { return budget_pages_ * page_size_; }
  std::size_t page_size() const { return page_size_; }
  // What kernels may touch after a block. It is allocated with the block, and must be pinned too.
  std::size_t padding() const { return traits_.padding; }
  // What all the tiers together can hold.
  std::size_t capacity() const { return budget() + room_below_; }
  // Between one page and the budget that it was opened with. Offloads down to a lower one, waiting
  // for streams if it must. Of calls that overlap, the last to start that succeeds has its way.
  Outcome set_budget(std::size_t bytes);

  Outcome stats(DeviceStats& stats);
  Outcome reset_peaks();
  // Null if the pool and the residency engine are sound; else what is wrong.
  const char* check();

  // Prediction (plans.cpp). The engine follows the plans that are offered to the journal.

  Outcome journal(Journal*& journal);
  // From now on large allocations keep the plans' time, and the journal gets them and their frees.
  Outcome learn();
  // For a plan that was declared: its owner keeps the time.
  Outcome tick(Range block);
  std::uint64_t ticks() { return residency_->prediction().follower().ticks(); }

  // Blocks (blocks.cpp). None of these waits for a stream.

  // Refuses what could not be pinned beside the pins that no stream is about to end.
  Outcome allocate(const Request& request, Block& block);
  Outcome allocate_group(std::span<const Request> members, std::span<Block> blocks);
  // A block on pages of its own, whose home is the caller's memory until it is freed.
  Outcome adopt(std::byte* home, std::size_t size, Block& block);
  Outcome free(Address start);
  // For an adopted block with no pins left. Writes it back first, and frees it even if that fails.
  Outcome free_adopted(Range block);
  Outcome free_except(Address start, std::span<const Range> keep);
  Outcome find(Address start, Block& block);
  // Once freed, the block is held until that point: for streams other than its own.
  Outcome record_use(Address start, StreamPoint until);
  // `count` is the operand, and then the result. kInvalid if that would be negative or overflow.
  Outcome change_references(Address start, CountChange change, std::uint32_t& count);

  // Pins and contents (pins.cpp). Ranges lie within live blocks.

  // All or nothing. Offloads other pages, and waits for streams' pins if they are in the way; or,
  // without patience, refuses with kWouldWait, and oldest_pin() says for what.
  Outcome pin(std::span<const PinRequest> requests, Patience patience = Patience::kWait);
  void unpin(std::span<const PinRequest> requests);
  // The pins end once the host has seen the point complete.
  void unpin_after(std::span<const PinRequest> requests, StreamPoint point);
  // Keeps what the caller has pinned in place until that point too.
  Outcome extend_pin(std::span<const PinRequest> requests, StreamPoint point);
  std::optional<StreamPoint> oldest_pin();
  // Counts the pins that have been left to streams.
  std::uint64_t pin_serial() const { return pin_serial_.load(std::memory_order_relaxed); }
  // The points at which streams let go of the range, counting pins left to them up to `serial`.
  std::vector<StreamPoint> pins_on(Range range, std::uint64_t serial);

  Outcome prefetch(Range range);
  Outcome offload(Range range);
  // kInvalid if a dirty page is pinned.
  Outcome write_back(Range range);
  // As Residency::set_dirty().
  Outcome set_dirty(Address address, bool dirty);
  Outcome resident_bytes(Range range, std::size_t& bytes);
  // The caller pins what is adopted or not a whole page. The rest takes no memory until written.
  Outcome zero(Range range);
  // Zeroes the free ranges that no stream can still touch.
  Outcome zero_idle();
  // Gives frames that hold nothing live back to the system, and idle slabs back to the space.
  Outcome trim(std::size_t& released_bytes);

  // Streams (streams.cpp).

  Outcome create_stream(StreamId& stream);
  // The number of somebody else's stream, the same at every call. It must outlive its pins.
  Outcome import_stream(NativeStream handle, StreamId& stream);
  // Waits for it as synchronize() does. Blocks allocated on it stay valid.
  Outcome close_stream(StreamId stream);
  Outcome handle_of(StreamId stream, NativeStream& handle);
  // The point after the work queued so far.
  Outcome record(StreamId stream, StreamPoint& point);
  // The same or a later point, with no call to the driver: its event is recorded when it is needed.
  Outcome promise(StreamId stream, StreamPoint& point);
  Outcome query(StreamPoint point, bool& complete);
  // Without patience this may return early, with kWouldWait.
  Outcome wait(StreamPoint point, Patience patience = Patience::kWait);
  // Waits for the device's own streams, and for every point given out on the others. That ends
  // their pins and frees what they held.
  Outcome synchronize();
  // Makes the stream's later work wait for the point, through the driver.
  Outcome order_after(StreamId stream, StreamPoint point);
  // The caller has arranged that: the stream may now reuse its blocks that the point held.
  Outcome note_order(StreamId stream, StreamPoint point);
  // Queues a copy. The caller pins both ends.
  Outcome copy(StreamId stream, Address to, Address from, std::size_t size, CopyKind kind);

 private:
  class Borrowed;
  class Call;

  bool completed(StreamPoint point) override;
  bool drained(StreamId stream) override;
  void released(const Block& block) override;

  // device.cpp
  Status reserve_space(const DeviceConfig& config);
  // This and all that follow need the lock.
  void start_io_threads();
  void publish_budget();
  Outcome shrink_to_budget();

  // blocks.cpp
  Request shaped(Request request) const;
  Outcome admit(std::size_t size);
  bool fits_beside_pins(Range range);
  void occupy(Range block);
  std::optional<Block> retire(Address start);
  void vacate(Range range);

  // pins.cpp
  std::span<std::uint32_t> holds_under(Range range);
  void add_holds(std::span<const PinRequest> requests);
  void drop_holds(std::span<const PinRequest> requests);
  void trail(std::span<const PinRequest> requests, StreamPoint point);
  void end_pins(Timeline& timeline);
  void poll();
  std::optional<StreamPoint> first_trailing_pin() const;
  Status zero_unused(Range range);

  // streams.cpp
  Timeline* find_stream(StreamId stream);
  Outcome add_stream(NativeStream handle, bool owned, StreamId& stream);
  Outcome await(StreamPoint point, Patience patience);
  Outcome drain(StreamId stream);
  Outcome retire_stream(StreamId stream);

  std::unique_ptr<Driver> driver_;
  DriverTraits traits_;
  std::size_t page_size_ = 0;
  std::atomic<std::size_t> budget_pages_{0};
  std::size_t room_below_ = 0;
  Range space_;
  Range host_cache_;
  MappedArray<bool> is_original_;  // the kernel clears it in a fork
  Ledger ledger_;
  std::unique_ptr<Residency> residency_;

  Mutex lock_;
  Condition quiet_;                   // a call or a wait has ended
  std::unique_ptr<Pool> pool_;        // null unless open() has succeeded
  std::size_t occupied_bytes_ = 0;    // used or held, and not adopted
  MappedArray<std::uint32_t> holds_;  // for each page, the pins not yet left to a stream
  std::size_t held_pages_ = 0;
  std::deque<Timeline> timelines_;  // stream n is at n - 1
  std::atomic<std::uint64_t> pin_serial_{0};
  std::vector<pthread_t> io_threads_;
  std::size_t calls_ = 0;
  // In order: the last request that succeeded, and those under way. The newest is in force.
  std::map<std::uint64_t, std::size_t> budget_requests_;
  std::uint64_t last_budget_request_ = 0;
  bool learning_ = false;
  bool closed_ = false;
  bool has_shut_ = false;  // close() has finished
};

// Holds the lock for a call that may let go of it, and makes close() wait for that call.
class Device::Call {
 public:
  explicit Call(Device& device) : device_(device), forked_(device.is_forked()) {
    if (forked_) return;
    device.lock_.lock();
    ++device.calls_;
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    if (forked_) return;
    if (--device_.calls_ == 0) device_.quiet_.notify_all();
    device_.lock_.unlock();
  }

  // For what works on a closed device too.
  Outcome entered() const { return forked_ ? Refusal::kForked : Refusal::kNone; }
  Outcome open() const { return !forked_ && device_.closed_ ? Refusal::kClosed : entered(); }

 private:
  Device& device_;
  bool forked_;
};

}  // namespace ebbtide
