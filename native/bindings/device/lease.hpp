// The lifetimes that Python and a device share. The GIL guards all of it, and comes before every
// lock of the device.
//
// A *lease* is the ownership of one block. A buffer and its pins share it, and the block is freed
// when the last of them is gone. Leases in turn share the DeviceOwner, and the device's memory is
// unmapped when that is destroyed. So nothing dangles, whatever is freed or closed first.
#pragma once

#include <nanobind/nanobind.h>

#include <map>

#include "bindings/device/gil.hpp"
#include "device/device.hpp"

namespace ebbtide::bindings {

namespace nb = nanobind;

class Lease;

class DeviceOwner {
 public:
  explicit DeviceOwner(std::unique_ptr<Driver> driver)
      : device(std::make_shared<Device>(std::move(driver))) {}
  DeviceOwner(const DeviceOwner&) = delete;
  DeviceOwner& operator=(const DeviceOwner&) = delete;
  ~DeviceOwner();

  // Keeps an object, such as host memory, alive until a stream's work has passed that point.
  void keep_alive(std::shared_ptr<void> object, StreamPoint until);
  void drop_finished();
  // Once the device is closed, this ends the leases that are not in use. Each of the others ends
  // with its last use.
  Outcome end_leases();
  // Returns the lease whose block holds the address, or null. Borrowed memory is never found.
  Lease* find(Address address);

  std::shared_ptr<Device> device;
  // The leases form a doubly linked list.
  Lease* newest = nullptr;
  bool closed = false;

 private:
  friend class Lease;
  void index(Lease& lease);

  std::vector<std::pair<std::shared_ptr<void>, StreamPoint>> kept_;
  // The first find() builds this, so that allocating pays for it only in a program that asks.
  std::map<Address, Lease*> by_address_;
  bool is_indexed_ = false;
};

enum class Origin : std::uint8_t { kAllocated, kAdopted, kBorrowed };

class Lease {
 public:
  Lease(std::shared_ptr<DeviceOwner> device_owner, Origin origin, const Block& block,
        std::size_t size);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { static_cast<void>(end()); }

  // Frees the block. After that, `owner` is null.
  Outcome end();
  // Ends the lease without a free, for a block that the pool no longer has.
  void detach();

  std::shared_ptr<DeviceOwner> owner;
  Origin origin;
  StreamId stream;
  Range block;
  std::size_t size;
  // Stream pins up to this serial number were made for the block's earlier owners.
  std::uint64_t serial;
  std::size_t users = 0;
  std::size_t pinned_bytes = 0;
  nb::handle buffer;  // null once that has been freed or collected
  nb::object name, tag;
  nb::object memory;  // adopted or borrowed
  // The Python object that keeps the caller's memory up to date, if there is one.
  nb::object backing;
  bool reports_unpins = false;  // to `backing`
  Lease* older;
  Lease* newer = nullptr;
};

// Keeps a lease from ending, even if its device is closed.
class LeaseUse {
 public:
  explicit LeaseUse(std::shared_ptr<Lease> lease) : lease_(std::move(lease)) { ++lease_->users; }
  LeaseUse(LeaseUse&&) = default;
  LeaseUse& operator=(LeaseUse&&) = delete;
  ~LeaseUse();

  Lease* operator->() const { return lease_.get(); }

 private:
  std::shared_ptr<Lease> lease_;
};

// A pin on parts of several buffers. Once released it ends at once or, if it has a stream, when
// that stream has done the work queued by then.
class Pin {
 public:
  Pin(std::shared_ptr<DeviceOwner> owner, StreamId stream)
      : owner_(std::move(owner)), stream_(stream) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { release(); }

  void add(const std::shared_ptr<Lease>& lease, Range part, Access access);
  // Returns the start of the block that a part lies in. Its buffer may have been freed since.
  Address address(std::size_t part) const { return uses_.at(part)->block.start; }
  // Returns the points until which other streams may still work for the blocks' earlier owners.
  std::vector<StreamPoint> earlier_owners_work() const;
  // Counts bytes that several parts cover only once.
  std::size_t bytes() const;
  // This releases the GIL while it runs.
  Outcome acquire();
  void release();

 private:
  void report_unpin(Device& device, const LeaseUse& use, Range part) const;

  std::shared_ptr<DeviceOwner> owner_;
  StreamId stream_;
  std::vector<LeaseUse> uses_;
  std::vector<PinRequest> requests_;  // one for each use; empty for borrowed memory
  bool acquired_ = false;
};

}  // namespace ebbtide::bindings
