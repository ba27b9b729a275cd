// A device as a framework's allocator.
//
// A framework never says what it touches, so each block is *held*: pinned from its allocation
// until the streams that may use it have passed its free. While paging is on, a block that shows
// up in an operator is let go, and from then on only operators pin it. What never shows up, such as
// a library's hidden workspace, stays held.
//
// Thread-safe. The lock comes before the device's, and nothing here calls Python.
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

// What one operator has pinned.
struct Pins {
  std::vector<PinRequest> requests;
};

class Allocator {
 public:
  Allocator(std::shared_ptr<Device> device, std::string name)
      : device_(std::move(device)), name_(std::move(name)) {}

  // Size 0 too gets an address of its own: the frameworks key their records by it.
  Address allocate(std::size_t size, NativeStream stream);
  // These three ignore addresses that lie in no block. Without a stream, the user is one whose
  // handle is not known.
  void free(Address start) noexcept;
  void record_stream(Address address, std::optional<NativeStream> stream);
  // Holds the block until it is freed, because its address has been given out.
  void expose(Address address);

  void empty_cache();
  // For a stream that is about to be destroyed, and has no live blocks.
  void forget_stream(NativeStream stream);

  // Lets go of the blocks at these addresses, and of those that have shown up before.
  void start_paging(std::span<const Address> tensors);
  // Holds every block again. False, with paging still on, if they do not fit.
  bool stop_paging();
  Pins begin_operator(std::span<const Address> reads, std::span<const Address> writes);
  void end_operator(const Pins& pins, std::span<const Address> results, NativeStream stream);
  // Whether any of the addresses lies in a block.
  bool owns_any(std::span<const Address> addresses);

 private:
  struct Tenant {
    PinRequest whole;
    StreamId stream;
    bool held = true;
    bool is_tensor = false;  // it has shown up in an operator
    bool exposed = false;
    bool has_unknown_users = false;
    std::vector<StreamId> other_streams{};
  };

  template <class Attempt>  // Outcome()
  void insist(std::size_t size, Attempt attempt);
  [[noreturn]] void refuse(Outcome outcome, std::size_t size);
  void check(Outcome outcome);
  StreamId number_of(NativeStream stream);
  Outcome settle();
  Outcome drain_quarantine();

  // These need the lock.
  Tenant* tenant_at(Address address);
  void let_go(Tenant& tenant);
  void retire(Tenant& tenant);

  std::shared_ptr<Device> device_;
  std::string name_;
  Mutex drain_lock_;  // comes before the other
  Mutex lock_;
  std::map<Address, Tenant> tenants_;
  std::deque<Tenant> quarantine_;  // freed, but unknown streams may still use them
  std::size_t quarantined_bytes_ = 0;
  bool paging_ = false;
};

}  // namespace ebbtide::plugins
