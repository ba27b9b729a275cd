// The residency engine decides which pages have frames, within the budget. This class is its
// interface: each call takes the residency lock, and has the parts (parts.hpp) do the work.
//
// Locks, outermost first: the owner's pool lock, the residency lock, the disk tier's buffer locks.
// The residency lock is never held across a transfer or a touch of the program's memory; the page
// is marked busy instead. No call here takes the pool lock or uses malloc. So all are safe in a
// signal handler, provided that every caller in a process with such a handler blocks signals.
//
// A failed call loses no contents. Ranges lie within the backend's space.
#pragma once

#include <span>

#include "policy/fault_rate.hpp"
#include "residency/parts.hpp"

namespace ebbtide {

struct PinRequest {
  Range range;
  Access access;
};

// One for each thread that faults. It starts as all zeros.
struct FaultingThread {
  Address last_address;
  std::uint32_t last_version;
  FaultRate fault_rate;
  RecentFaults recent_faults;
  SoloMisses solo_misses;
  Stride stride;

  // For a touch that ought to succeed: whether it has failed before, with nothing changed since.
  bool repeats(Address address, const Page& page) {
    const bool is_same_address = std::exchange(last_address, address) == address;
    return std::exchange(last_version, page.version()) == page.version() && is_same_address;
  }
};

struct ResidencyStats {
  std::size_t frame_bytes;   // all the physical memory held
  std::size_t shared_bytes;  // the part of it that the kernel counts as shared memory
  std::size_t spare_bytes;   // the part of it that holds nothing live
  std::size_t pinned_bytes;
  std::size_t cached_bytes;
  std::uint64_t touches;
  bool is_paging;  // it has lately needed to evict, and the disk has room
};

class Residency : private ResidencyParts {
 public:
  using ResidencyParts::open, ResidencyParts::ResidencyParts;

  // These take no lock.
  Occupancy& occupancy() { return pages.occupancy(); }
  PagePromises& promises() { return pages.promises(); }  // opened by an owner that admits blocks
  Prediction& prediction() { return policy.prediction; }
  Row& row() const { return account.row(); }
  Descriptor& spill_file() { return storage.disk().descriptor(); }
  bool is_writable(Range range);  // only a hint, unless the range is pinned
  bool is_wired(Range range);
  bool has_wires() const { return pages.has_wires(); }
  bool needs_io_threads() const { return io_signal.was_raised(); }

  // This one is not signal-safe: see Codecs::load(). Until it is called, no codec is used.
  void load_codecs() { storage.disk().load_codecs(); }

  // Faults and pins (access.cpp).

  // `access` is what the processor reported, if it can tell. `served` is cleared if the fault is a
  // crash of the program's own.
  Status fault(Address address, std::optional<Access> access, FaultingThread& thread, bool& served);
  // Pins all or nothing. If more than `limit` bytes would then be pinned, it evicts nothing and
  // fails with kNoRoom.
  Status pin(std::span<const PinRequest> requests, std::size_t limit = SIZE_MAX);
  void unpin(std::span<const PinRequest> requests);
  // Pins the range for writing until its pages are freed, after which the owner calls discard().
  Status wire(Range range);
  // Makes whole pages of those in the range that are split.
  Status join(Range range);
  // Starts reading the range in, and does not wait.
  void prefetch(Range range);
  // Does the same and waits. It stops early if `limit` bytes are pinned, which leaves no frame.
  Status load(Range range, std::size_t limit);

  // Changing what pages hold (contents.cpp). Unless a call says "any range", its range starts on a
  // page and shares no page with another block.

  // Any range. Whole pages become zeros that cost nothing until they are written.
  Status zero(Range range);
  // Forgets the contents, and gives up the frames, backing and wires.
  Status discard(Range range);
  // `map()` has the kernel map a file over the discarded range, read-only, and returns a Status.
  template <class Map>
  Status adopt_mapping(Range range, Map map);
  // The caller's memory is the range's backing, from now until it is discarded.
  Status adopt(Range range, std::byte* memory);
  Status adopt(Address page, ScatteredMemory& memory);
  // Any range. Copies dirty adopted pages to the caller's memory.
  Status write_back(Range range);
  // Any range. Copies dirty pages to a lower tier, and keeps their frames. It leaves out those that
  // are pinned, and then fails with kNoRoom.
  Status save(Range range);
  std::optional<bool> is_dirty_if_pinned(Address address);
  // For an adopted page that the caller has pinned. A dirty one becomes writable. A clean one keeps
  // its protection, and the caller answers for any writes that then go unnoticed.
  Status set_dirty(Address address, bool dirty);
  // Any range. Evicts the pages that are not pinned, and waits for that.
  Status offload(Range range);
  // The same for every page with a frame of its own. A page that cannot be saved stays.
  void offload_all();
  // Any range. Evicts the clean pages that are not pinned, and leaves the dirty ones to the I/O
  // threads. Each keeps its frame until another page needs it.
  Status evict_soon(Range range);
  // Any range. Has the I/O threads save the dirty pages that are not pinned. They stay in use.
  void save_soon(Range range);
  // Any range. How much of it can be used without a transfer.
  std::size_t resident_bytes(Range range);
  // Whether the page at this address is still the kernel's mapping of a file.
  bool shows_file(Address address);

  // The budget, the I/O threads and forks (residency.cpp).

  ResidencyStats stats();
  // Gives up what this process holds beyond its part of the budget. With `waits`, that goes on
  // until the job is within its budget, and includes waiting for the other processes.
  Status rebalance(bool waits);
  // Returns up to `bytes` of frames that hold nothing live to the system, and says how much.
  std::size_t release_spare(std::size_t bytes);
  // Clears the ledger's rows of dead processes.
  void reap();

  // An upper bound on the kernel's mappings that the engine is using.
  std::size_t mappings();
  void limit_mappings(std::size_t max_mappings);
  // For when the kernel has no mappings left. False if the engine has none to give up.
  bool give_up_mappings();

  // Some of the threads compute checksums while the others keep the disk busy.
  static constexpr int kIoThreads = 8;
  void run_io_thread();  // returns after stop_io_threads()
  void stop_io_threads();
  // Does their work in the calling thread, until there is none.
  void do_background_work();

  // Starts watching touches now, rather than when a victim is first needed.
  void watch();
  // `path` is the file of the job's journals, or null for a private journal.
  Status start_prediction(const char* path, bool tracing);

  // The lock is held from the first of these to the end of either of the others. `copy_bytes` of
  // the budget are set aside for what the child will copy. If before_fork() fails, the parent can
  // go on but the child must not.
  Status before_fork(std::int64_t copy_bytes);
  void after_fork_in_parent();
  void after_fork_in_child();

  // Null if the invariants hold, else what is wrong.
  const char* check();
  // From now on check() runs every so often, and `on_verdict` gets its result under the lock.
  void keep_checking(void (*on_verdict)(const char* fault));

 private:
  // How much of its page a touch seems to use. A step belongs to a walk through split pages.
  enum class Use : std::uint8_t { kDense, kSparse, kStep };

  bool is_near_live_bytes(Address address);
  Status fault_on_subpage(Page& page, Address address, std::optional<Access> access,
                          FaultingThread& thread, bool& served, bool& needs_whole_page);
  Status fault_on_page(Page& page, Address address, std::optional<Access> reported,
                       FaultingThread& thread, bool& served);
  void record_touch(Page& page, Address address, Access access, Use use);
  Status zero_without_loading(Page& page, Range part, bool& is_done);
  void check_if_due();

  void (*on_verdict_)(const char*) = nullptr;
  std::size_t calls_since_check_ = 0;
};

template <class Map>
Status Residency::adopt_mapping(Range range, Map map) {
  const Locked locked(pages.lock());
  // A read past the end of a neighbouring block may have brought a page in again.
  while (std::ranges::any_of(pages.under(range), &Page::is_busy)) pages.wait_for_change();
  for (Page& page : pages.under(range)) EBBTIDE_TRY(evictor.discard(page));
  EBBTIDE_TRY(map());
  policy.prediction.trace(EventKind::kMapFile, range);
  for (Page& page : pages.under(range)) pages.lend_file(page, range.overlap(pages.range(page)));
  return {};
}

}  // namespace ebbtide
