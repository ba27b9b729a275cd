// A device as a framework's allocator.
//
// A framework never says what it touches, so each block gets a *lifetime pin*. That lasts from its
// allocation until the streams that may use it have passed its free. While paging is on, a block
// that an operator is seen to use loses this pin, and from then on only operators pin it. A block
// that is never seen, such as a library's hidden workspace, keeps it.
//
// Every call is thread-safe, and none calls Python. Locks, outermost first: `drain_lock_`, `lock_`,
// then the device's.
#pragma once

#include <deque>
#include <map>
#include <stdexcept>

#include "device/device.hpp"

namespace ebbtide::plugins {

struct Refused : std::runtime_error {
  using std::runtime_error::runtime_error;
};
struct OutOfMemory : Refused {
  using Refused::Refused;
};

// The pins of one running operator.
struct OperatorPins {
  std::vector<PinRequest> requests;
};

class Allocator {
 public:
  Allocator(std::shared_ptr<Device> device, std::string name)
      : device_(std::move(device)), name_(std::move(name)) {}

  // Even size 0 gets an address of its own, because the frameworks key their records by it.
  Address allocate(std::size_t size, NativeStream stream);
  // These three ignore addresses that lie in no block. A `stream` of nullopt stands for one whose
  // handle is not known.
  void free(Address start) noexcept;
  void record_stream(Address address, std::optional<NativeStream> stream);
  // Keeps the block pinned until it is freed, because its raw address has been given out.
  void expose(Address address);

  void empty_cache();
  // Lets the device with that index reach the blocks of this one. False if it cannot.
  bool admit_peer(int index) { return device_->driver().admit_peer(index).ok(); }
  // Call this for a stream that is about to be destroyed, and has no live blocks.
  void forget_stream(NativeStream stream);

  // Ends the lifetime pins of the blocks at these addresses, and of those seen in operators before.
  void start_paging(std::span<const Address> tensors);
  // Restores every lifetime pin. Returns false, with paging still on, if they do not fit.
  bool stop_paging();
  OperatorPins begin_operator(std::span<const Address> reads, std::span<const Address> writes);
  void end_operator(const OperatorPins& pins, std::span<const Address> results,
                    NativeStream stream);
  // Says whether any of the addresses lies in a block.
  bool owns_any(std::span<const Address> addresses);

 private:
  struct BlockRecord {
    PinRequest whole;
    StreamId stream;
    bool has_lifetime_pin = true;
    bool is_tensor = false;  // seen in an operator, or named to start_paging()
    // Its raw address has been given out.
    bool exposed = false;
    bool has_unknown_users = false;
    std::vector<StreamId> other_streams{};
  };

  template <class Attempt>  // Outcome()
  void retry_or_throw(std::size_t size, Attempt attempt);
  [[noreturn]] void throw_refusal(Outcome outcome, std::size_t size);
  void throw_if_refused(Outcome outcome);
  StreamId number_of(NativeStream stream);
  Outcome drain_freed();
  Outcome drain_quarantine();

  // These need the lock.
  BlockRecord* record_at(Address address);
  void end_lifetime_pin(BlockRecord& record);
  void unpin_and_free(BlockRecord& record);

  std::shared_ptr<Device> device_;
  std::string name_;
  Mutex drain_lock_;
  Mutex lock_;
  std::map<Address, BlockRecord> records_;
  std::deque<BlockRecord> quarantine_;  // freed blocks that unknown streams may still use
  std::size_t quarantined_bytes_ = 0;
  bool paging_ = false;
};

}  // namespace ebbtide::plugins
