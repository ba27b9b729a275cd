// What the residency engine needs from a kind of memory.
//
// A backend owns a reserved address range, cut into pages, and *frames*: page-sized units of
// physical memory. A frame is either attached behind one page or *parked*, out of the program's
// reach. Contents move only while a frame is parked, so nobody ever sees half a page.
//
// Calls in the first group are made under the residency lock. Transfers are made outside it, from
// any thread, and return when done; the engine's I/O threads make them asynchronous.
// A call that fails leaves the frame where and as it was.
#pragma once

#include "backend/subpage_backend.hpp"

namespace ebbtide {

using Frame = std::uint32_t;

class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  // Both are multiples of page_size(), a power of two.
  virtual Range space() const = 0;
  virtual std::size_t page_size() const = 0;

  // Makes a parked frame. Its physical memory may be allocated as late as prepare().
  virtual Status create_frame(Frame& frame) = 0;
  // The frame must be parked, or its page must have been overwritten by attach() or vacate().
  virtual void destroy_frame(Frame frame) = 0;
  // Replaces in one step whatever is behind the page.
  virtual Status attach(Frame frame, Address page, Access access) = 0;
  virtual Status park(Frame frame, Address page) = 0;
  // Only an engine that serves faults asks for kNone. A frame is readable again once parked.
  virtual Status protect(Frame frame, Address page, Access access) = 0;
  // Makes the page inaccessible, whatever was behind it.
  virtual Status vacate(Address page) = 0;
  // Lets the page read as zeros without a frame. False if this memory cannot.
  virtual bool lend_zeros(Address page) = 0;
  // Makes a read-only kernel mapping writable, so that the kernel alone looks after it.
  virtual Status hand_to_kernel(Range range) = 0;

  // While a batch is open, attach() and park() may leave work undone, to do it for many pages at
  // once. An attached page is then sure to be accessible only after an end that has succeeded. The
  // lock may be released in a batch, so batches can overlap.
  virtual void begin_batch() {}
  virtual Status end_batch() { return {}; }
  // If so, free pages keep their frames for their next blocks while the budget has room for more.
  virtual bool moves_frames_slowly() const { return false; }

  // Readies a parked frame to be filled, with zeros if `zeroed`.
  virtual Status prepare(Frame frame, bool zeroed) = 0;
  // A parked frame as host memory, for direct I/O; null if the host cannot address it.
  virtual std::byte* host_view(Frame frame) = 0;
  virtual Status copy_in(Frame frame, std::size_t offset, const std::byte* from,
                         std::size_t size) = 0;
  virtual Status copy_out(Frame frame, std::size_t offset, std::byte* to, std::size_t size) = 0;
  // Writes zeros over attached, writable memory.
  virtual Status clear(Range range) = 0;

  // False while parts of the page have protections or mappings of their own.
  virtual bool may_split(Address) { return true; }

  // Evicting a page needs a few more mappings for a moment. So some are held in reserve, and
  // released when the kernel has no others left.
  virtual void hold_spare_mappings() {}
  virtual void release_spare_mappings() {}

  // Called when a page is first to be split. Null if pages cannot be.
  virtual SubpageBackend* start_subpages() { return nullptr; }
  // Readies an absent page for its subpages. If this fails, the page is as it was.
  virtual Status open_for_subpages(Address, SubpageBackend&) { return {Failure::kMapping}; }
  virtual void after_fork_in_child() {}
};

}  // namespace ebbtide
