// A device joins the pool and the residency engine to one driver. The library is built on it.
//
// Allocating takes only addresses, and a pin gives them memory. Nothing may touch a block outside a
// pin. A *caller's pin* lasts until unpin(). Work on a stream needs a pin that outlasts the call
// that queues it, so unpin_after() turns it into a *stream pin*, which ends when that work has. An
// allocator for a framework, which never says what it touches, therefore calls allocate() and
// pin(), and later unpin_after() and free(). A freed block is reused at once by its own stream.
//
// Every call is thread-safe, and none is signal-safe. Locks, outermost first: the device's, the
// residency lock or a shared page's, the driver's. The device's lock is not held while waiting for
// a stream, nor during a transfer except in zero_idle(). In a forked child every call refuses, and
// the device must not be destroyed.
#pragma once

#include <pthread.h>

#include <vector>

#include "backend/host/host_driver.hpp"
#include "device/budget_requests.hpp"
#include "device/caller_pins.hpp"
#include "device/shared_pages.hpp"
#include "device/staging_pool.hpp"
#include "device/stream_table.hpp"
#include "device/types.hpp"
#include "pool/pool.hpp"

namespace ebbtide {

class Device final : private PoolOwner {
 public:
  explicit Device(std::unique_ptr<Driver> driver) : driver_(std::move(driver)) {}
  ~Device();

  // Opening and closing (device.cpp).

  // Call this once, before any other call.
  Status open(const DeviceConfig& config);
  // Waits for the calls under way and for the streams, then releases the host cache and spill file.
  // Pinned pages stay as they are. From then on only unpinning, writing back and freeing work.
  void close();
  bool is_forked() const {
    if (opening_process_id_ != 0) return sys::process_id() != opening_process_id_;
    return is_opening_process_.size() != 0 && !is_opening_process_[0];
  }

  Driver& driver() { return *driver_; }
  Residency& residency() { return *residency_; }
  StagingPool& staging() { return staging_; }
  Range space() const { return space_; }
  std::size_t budget() const { return budget_pages_ * page_size_; }
  std::size_t page_size() const { return page_size_; }
  // The bytes that kernels may touch after a block. They are part of it, and must be pinned too.
  std::size_t padding() const { return traits_.padding; }
  // The bytes that the budget, the host cache and the spill file can hold together.
  std::size_t capacity() const { return budget() + lower_tier_bytes_; }
  // `bytes` is between one page and the opening budget. Lowering it offloads, and waits for streams
  // if it must. Among overlapping calls, the last to start that succeeds sets the budget.
  Outcome set_budget(std::size_t bytes);

  Outcome stats(DeviceStats& stats);
  // The size of the largest block that allocate() is sure to grant now.
  Outcome available_bytes(std::size_t& bytes);
  Outcome reset_peaks();
  // Returns null if the pool and the residency engine are sound, and otherwise what is broken.
  const char* check();

  // Prediction (plans.cpp). The engine follows the plans that are offered to the journal.

  Outcome journal(Journal*& journal);
  // From now on each large allocation is a tick, and the journal records it and its free.
  Outcome learn();
  // Advances the clock of a plan that the caller declared, rather than one that was learned.
  Outcome tick(Range block);
  // Starts evicting the range's unpinned pages, which such a plan has no room to keep.
  Outcome evict_soon(Range range);
  // Starts saving the range's unpinned pages, which such a plan evicts before it writes them again.
  Outcome save_soon(Range range);
  // Starts loading the range's pages, whichever blocks they hold.
  Outcome load_soon(Range range);
  std::uint64_t ticks() { return residency_->prediction().follower().ticks(); }

  // Blocks (blocks.cpp). None of these waits for a stream.

  // Refuses a block that could not be pinned beside the callers' pins.
  Outcome allocate(const Request& request, Block& block);
  Outcome allocate_group(std::span<const Request> members, std::span<Block> blocks);
  Outcome free(Address start);
  Outcome free_except(Address start, std::span<const Range> keep);
  // Notes that a stream other than its own uses the block. Once freed, it is held until that point.
  Outcome record_use(Address start, StreamPoint until);
  // `count` is the operand, and receives the result. A negative or overflowing result is kInvalid.
  Outcome change_references(Address start, CountChange change, std::uint32_t& count);

  // Adopted blocks (adoption.cpp). The caller's memory backs each until it is freed.

  // A block of half a page or less shares its page with others of its kind.
  Outcome adopt(std::byte* backing, std::size_t size, Block& block);
  // The blocks lie back to back from the start of a page.
  Outcome adopt_group(std::span<const Range> memories, std::span<Block> blocks);
  // The block must have no pins left. This writes it back first, and frees it even if that fails.
  Outcome free_adopted(Range block);

  // Pins (pins.cpp). Ranges lie within live blocks.

  // Pins all the ranges or none, and offloads other pages to make room. If stream pins are in the
  // way, kBlock waits for them. kTry refuses with kWouldWait, and oldest_pin() gives the point.
  Outcome pin(std::span<const PinRequest> requests, WaitMode mode = WaitMode::kBlock);
  void unpin(std::span<const PinRequest> requests);
  // Turns the caller's pins into stream pins, which end once the host has seen the point complete.
  void unpin_after(std::span<const PinRequest> requests, StreamPoint point);
  // Adds stream pins until that point, on ranges that the caller has pinned already.
  Outcome extend_pin(std::span<const PinRequest> requests, StreamPoint point);
  std::optional<StreamPoint> oldest_pin();
  // The serial number of the latest stream pins. It needs no lock.
  std::uint64_t pin_serial() const { return streams_.pin_serial(); }
  // Returns the point on each stream at which its pins on the range end, counting only the pins up
  // to `max_serial`.
  std::vector<StreamPoint> pins_on(Range range, std::uint64_t max_serial);

  // Moving and changing what pages hold (contents.cpp). Ranges lie within live blocks.

  Outcome prefetch(Range range);
  // Prefetches as much as fits beside the pins, and waits for that.
  Outcome load(Range range);
  Outcome offload(Range range);
  // The first is for adopted blocks, and the second for the others. Both keep the range in memory,
  // and refuse with kInvalid if a dirty page is pinned.
  Outcome write_back(Range range);
  Outcome save(Range range);
  // For an adopted block, this and set_dirty() concern only its own part of the page.
  std::optional<bool> is_dirty_if_pinned(Address address);
  // See Residency::set_dirty().
  Outcome set_dirty(Address address, bool dirty);
  Outcome resident_bytes(Range range, std::size_t& bytes);
  // The caller must pin adopted pages, and those that the range covers only in part. The other
  // pages take no memory until they are written.
  Outcome zero(Range range);
  // Zeroes the free ranges that no stream can still touch.
  Outcome zero_idle();
  // Gives idle frames and staging memory back to the system, and idle slabs back to the space.
  Outcome trim(std::size_t& released_bytes);

  // Streams (streams.cpp).

  Outcome create_stream(StreamId& stream);
  // Gives a number to a stream that the caller owns, the same one at every call. The stream must
  // outlive its pins.
  Outcome import_stream(NativeStream handle, StreamId& stream);
  // Does the same for the tasks of a host thread, on any kind of device. An accelerator's stream
  // cannot wait for its points, so order_after() waits for those itself.
  Outcome import_queue(HostQueue& queue, StreamId& stream);
  // Waits for the stream as synchronize() does. Blocks that were allocated on it stay valid.
  Outcome close_stream(StreamId stream);
  Outcome handle_of(StreamId stream, NativeStream& handle);
  // Gives the point after the work queued so far.
  Outcome record(StreamId stream, StreamPoint& point);
  // Gives the same or a later point, without calling the driver. Its event is recorded when needed.
  Outcome record_lazily(StreamId stream, StreamPoint& point);
  Outcome query(StreamPoint point, bool& complete);
  // With kTry this waits for the driver only once, and then refuses with kWouldWait.
  Outcome wait(StreamPoint point, WaitMode mode = WaitMode::kBlock);
  // Waits for the device's own streams, and for every point given out on imported ones. That ends
  // their pins, and frees the blocks that were held for them.
  Outcome synchronize();
  // Makes the stream's later work wait for the point, through the driver.
  Outcome order_after(StreamId stream, StreamPoint point);
  // Notes that the caller has arranged that order. The stream may now reuse those of its own blocks
  // that were held until the point.
  Outcome note_order(StreamId stream, StreamPoint point);
  // Queues a copy. The caller pins both ends.
  Outcome copy(StreamId stream, Address to, Address from, std::size_t size, CopyKind kind);

 private:
  class StreamInUse;
  class Call;

  // The pool calls these, under the lock.
  bool completed(StreamPoint point) override;
  bool drained(StreamId stream) override;
  void released(const Block& block) override;

  // plans.cpp. Queues transfers by `begin`, and leaves them to the I/O threads.
  template <class Begin>
  Outcome move_soon(Begin begin);

  // device.cpp
  Status reserve_space(const DeviceConfig& config);
  // This method and all those below need the lock.
  void start_io_threads();
  void publish_budget();
  Outcome shrink_to_budget();

  // blocks.cpp
  Request padded_and_aligned(Request request) const;
  Outcome check_capacity(std::size_t size);
  bool fits_beside_pins(Range range);
  void mark_occupied(Range block);
  std::optional<Block> free_in_pool(Address start);
  void mark_unoccupied(Range range);

  // adoption.cpp
  Outcome place_adopted(std::span<const Range> memories, std::span<Block> blocks);
  Status back_pages(Range block, Range memory, std::vector<std::unique_ptr<SharedPage>>& shared);
  Outcome free_adopted_pages(Range pages);

  // pins.cpp
  Status pin_pages(std::span<const PinRequest> requests, std::size_t limit);
  void unpin_pages(std::span<const PinRequest> requests);
  void leave_to_stream(std::span<const PinRequest> requests, StreamPoint until);
  void end_completed_pins(Timeline& timeline);
  // Ends the stream pins and the pending uses whose points have completed.
  void poll();

  // contents.cpp
  void want_parts(Range range);
  Status write_back_split(const SplitRange& split);
  Status zero_unused(Range range);

  // streams.cpp
  Outcome issue_point(StreamId stream, StreamPoint& point);
  Outcome wait_for_point(StreamPoint point, WaitMode mode);
  Outcome wait_for_stream(StreamId stream);
  Outcome wait_and_close(StreamId stream);

  std::unique_ptr<Driver> driver_;
  HostDriver queue_events_;  // makes the events of imported queues, and is never opened
  StagingPool staging_{*driver_};
  DriverTraits traits_;
  std::size_t page_size_ = 0;
  std::atomic<std::size_t> budget_pages_{0};
  std::size_t lower_tier_bytes_ = 0;
  Range space_;
  Range host_cache_;
  MappedArray<bool> is_opening_process_;  // true until the kernel wipes it in a forked child
  long opening_process_id_ = 0;           // only where it cannot, as this takes a system call
  Ledger ledger_;
  std::unique_ptr<Residency> residency_;

  Mutex lock_;                      // guards the fields below
  Condition activity_ended_;        // a call, or a use of a stream, has ended
  std::unique_ptr<Pool> pool_;      // null unless open() has succeeded
  std::size_t occupied_bytes_ = 0;  // in used and held blocks, other than adopted ones
  CallerPins caller_pins_;
  SharedPages shared_pages_;
  std::size_t adopted_without_pages_ = 0;  // adopted blocks that lie wholly in shared pages
  StreamTable streams_;
  BudgetRequests budget_requests_;
  std::vector<pthread_t> io_threads_;
  std::size_t calls_under_way_ = 0;
  bool learning_ = false;
  bool closed_ = false;
  bool close_finished_ = false;
};

// Holds the device's lock for one public call. The call may release the lock for a while, so it is
// counted too, and close() waits until no call is under way.
class Device::Call {
 public:
  explicit Call(Device& device) : device_(device), forked_(device.is_forked()) {
    if (forked_) return;
    device.lock_.lock();
    ++device.calls_under_way_;
  }
  Call(const Call&) = delete;
  Call& operator=(const Call&) = delete;
  ~Call() {
    if (forked_) return;
    if (--device_.calls_under_way_ == 0) device_.activity_ended_.notify_all();
    device_.lock_.unlock();
  }

  // The first is for calls that work on a closed device too.
  Outcome check_not_forked() const { return forked_ ? Refusal::kForked : Refusal::kNone; }
  Outcome check_open() const {
    return !forked_ && device_.closed_ ? Refusal::kClosed : check_not_forked();
  }

 private:
  Device& device_;
  bool forked_;
};

}  // namespace ebbtide
