// Who keeps what alive between Python and a device. All of it is guarded by the GIL.
//
// A buffer and its pins share a lease, and the block is freed when the last of them lets go. Leases
// share the tenancy, and the device's memory is unmapped when that goes. So nothing dangles,
// whatever is freed or closed first.
#pragma once

#include <nanobind/nanobind.h>

#include <exception>

#include "device/device.hpp"

namespace ebbtide::bindings {

namespace nb = nanobind;

class Lease;

class Tenancy {
 public:
  explicit Tenancy(std::unique_ptr<Driver> driver)
      : device(std::make_shared<Device>(std::move(driver))) {}
  Tenancy(const Tenancy&) = delete;
  Tenancy& operator=(const Tenancy&) = delete;
  ~Tenancy();

  // Keeps host memory alive for a stream's work.
  void keep(std::shared_ptr<void> thing, StreamPoint until);
  void drop_finished();
  // Of a closed device: ends the leases that are not in use. The others end with their use.
  Outcome end_leases();

  std::shared_ptr<Device> device;
  Lease* newest = nullptr;
  bool closed = false;

 private:
  std::vector<std::pair<std::shared_ptr<void>, StreamPoint>> kept_;
};

enum class Origin : std::uint8_t { kAllocated, kAdopted, kBorrowed };

class Lease {
 public:
  Lease(std::shared_ptr<Tenancy> tenancy, Origin origin, const Block& block, std::size_t size);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  ~Lease() { static_cast<void>(end()); }

  // Frees the block, after which `tenancy` is null.
  Outcome end();
  // For a block that the pool no longer has.
  void forget();

  std::shared_ptr<Tenancy> tenancy;
  Origin origin;
  StreamId stream;
  Range block;
  std::size_t size;
  std::uint64_t serial;  // streams' pins up to this one were for the block's earlier owners
  std::size_t users = 0;
  std::size_t pinned_bytes = 0;
  nb::object name, tag;
  nb::object memory;            // adopted or borrowed
  nb::object home;              // Python's Backing, if the caller's memory is kept up to date
  bool reports_unpins = false;  // to the home
  Lease* older;
  Lease* newer = nullptr;
};

// Keeps a lease from ending, even if its device is closed.
class Use {
 public:
  explicit Use(std::shared_ptr<Lease> lease) : lease_(std::move(lease)) { ++lease_->users; }
  Use(Use&&) = default;
  Use& operator=(Use&&) = delete;
  ~Use();

  Lease* operator->() const { return lease_.get(); }

 private:
  std::shared_ptr<Lease> lease_;
};

// Ends at once, or when its stream has done the work queued by then.
class Pin {
 public:
  Pin(std::shared_ptr<Tenancy> tenancy, StreamId stream)
      : tenancy_(std::move(tenancy)), stream_(stream) {}
  Pin(const Pin&) = delete;
  Pin& operator=(const Pin&) = delete;
  ~Pin() { release(); }

  void add(const std::shared_ptr<Lease>& lease, Range part, Access access);
  // Of the block behind a part: its buffer may have been freed since.
  Address address(std::size_t part) const { return uses_.at(part)->block.start; }
  // Where the blocks' earlier owners may still be at work.
  std::vector<StreamPoint> hazards() const;
  std::size_t bytes() const;
  // Releases the GIL.
  Outcome acquire();
  void release();

 private:
  void report_unpin(Device& device, const Use& use, Range part) const;

  std::shared_ptr<Tenancy> tenancy_;
  StreamId stream_;
  std::vector<Use> uses_;
  std::vector<PinRequest> requests_;  // one for each use; empty if that is of borrowed memory
  bool acquired_ = false;
};

// Python ends a daemon thread that wants the GIL at exit by unwinding it, which would run our
// destructors without the GIL. Such a thread sleeps here instead, until the process ends.
template <class Call>
void minding_exit(Call call) {
  struct Guard {
    ~Guard() {
      while (!returned && std::uncaught_exceptions() == exceptions) sys::sleep(sys::kSecond);
    }
    int exceptions = std::uncaught_exceptions();
    bool returned = false;
  } guard;
  call();
  guard.returned = true;
}

// A call into the device that may take long.
template <class Call>
auto without_gil(Call call) {
  PyThreadState* thread = PyEval_SaveThread();
  auto result = call();
  minding_exit([&] { PyEval_RestoreThread(thread); });
  return result;
}

}  // namespace ebbtide::bindings
