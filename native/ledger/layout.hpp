// The job's accounts, as they lie in memory that all its processes share.
//
// Any process can be killed at any instruction, so there is no shared lock: every field is one
// atomic, and updates are ordered so that a death in between overcounts and never frees too soon.
// Whoever clears the dead process's row then corrects the counts (repair.cpp).
#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "platform/capabilities.hpp"
#include "platform/sync.hpp"

namespace ebbtide {

using Tally = std::atomic<std::int64_t>;
using RowIndex = std::uint32_t;
using Slot = std::uint32_t;          // a page-sized place in the spill file
using Share = std::uint32_t;         // a frame that processes hold in common since a fork
using PromisedPage = std::uint32_t;  // a page's worth of contents that the job must keep

inline void raise_to(Tally& peak, std::int64_t value) {
  std::int64_t seen = peak.load(std::memory_order_relaxed);
  while (seen < value && !peak.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

// Every process that can give up frames looks at the ledger at least this often.
inline constexpr sys::Nanoseconds kLongestRound = 100 * sys::kMillisecond;

enum class Compression : std::uint8_t {
  kNever,
  kIfFaster,
  kAlways,  // for tests: each method in turn, whatever the disk's speed
};

// Fixed before the first process joins.
struct JobSettings {
  std::int64_t max_budget = 0;  // sizes the tables; the budget in force is in JobTotals
  std::int64_t page_size = 2 * kMiB;
  std::uint32_t rows = 1;
  std::uint32_t slots = 0;
  std::uint32_t shares = 0;
  std::int32_t numa_node = -1;  // negative for no binding
  bool tracing = false;
  // For subpages that take mappings: their size, and how many a process may have in memory.
  std::uint32_t mapped_subpage_size = 4 * kKiB;
  std::uint32_t max_mapped_subpages = 0;
  Compression compression = Compression::kNever;
  Capabilities capabilities;
  // The spill file's file system accepts O_DIRECT, and keeps the pages in a cache anyway.
  bool direct_io_is_buffered = false;
  bool file_size_limits_slots = false;  // `ulimit -f` is what sets `slots`

  // Only `--torture` and tests change these, to make a small program page all the time.
  std::size_t max_unpinned_frames = SIZE_MAX;  // in each process, outside its pins
  std::size_t max_transfer_pin_bytes = SIZE_MAX;
  sys::Nanoseconds shortest_round = kLongestRound / 25;
  bool evicts_at_each_allocation = false;
  bool splits_regardless = false;
  SubpageMethod best_subpage_method = SubpageMethod::kUserfaultfd;
  bool spills_to_page_cache = false;  // quicker for tiny pages, but charged to the job

  std::array<char, 64> journals_path{};  // opens the file that holds a journal for each row
  std::array<char, 64> spill_path{};     // opens the unlinked spill file
  std::array<char, 256> spill_directory{};
  // Empty where bytes can be locked. Otherwise it holds `rows` + 1 files, numbered in a row.
  std::array<char, 64> lock_files_path{};
  std::uint32_t first_lock_file = 0;
};

// How a table of counted ids is filled.
struct IdUsage {
  std::atomic<std::uint32_t> lowest_free;  // a hint
  Tally ever;                              // ids from here up have never been claimed
  Tally claimed;
};

// "FILE\tLINE\tFUNCTION" in UTF-8, up to a NUL. It is empty if unknown.
using PythonLine = std::array<char, 512>;

// What the launcher asks when the job seems to thrash, so that its warning can name a cause.
struct Inquiry {
  enum class Stage : std::uint8_t { kNone, kAsked, kTaken, kAnswered };

  std::atomic<std::uint8_t> number;  // the launcher changes it to begin an inquiry
  Tally touched_bytes;               // the pages that have faulted since then, each counted once
  // One wait is described each time that the launcher asks. An answer that takes long may be
  // overwritten by the next, so the launcher trusts only one that it has had repeatedly.
  std::atomic<Stage> stage;
  Tally block_bytes;  // 0 unless the address lies in a large block
  PythonLine allocating_line;
  PythonLine waiting_line;
};

// How samples of the written pages have compressed, whether or not that paid on this disk. From
// this a report predicts other disks.
struct CodecTrials {
  struct Method {
    Tally packed_bytes;
    Tally nanoseconds;
  };
  static constexpr std::size_t kMethods = 4;

  Tally sampled_bytes;
  std::array<Method, kMethods> methods;
};

struct JobTotals {
  // Written only by Ledger::set_budget().
  Tally budget;
  Tally headroom;  // kept free for code pages, the kernel and sudden growth

  // Written by the launcher: what the job holds beyond its rows, and what the disk can take.
  Tally unseen_bytes;
  Tally spill_capacity;
  Tally code_room_bytes;  // left to the page cache, for as long as no block needs it
  // The shared memory that processes have seen themselves fill, in all. Until a survey has covered
  // it, it comes off the budget.
  Tally shared_memory_added;
  Tally shared_memory_surveying;
  Tally shared_memory_surveyed;

  Tally rows_ever;
  IdUsage slots;
  IdUsage shares;
  Tally slots_allocated;   // the spill file's length
  Tally slowest_transfer;  // in nanoseconds, of late
  Tally shares_leaving;
  Tally share_changes;  // tells holders when to look at their shares again
  IdUsage promised_pages;
  Tally full_disk_requests;  // each asks every process to keep no page both in memory and on disk
  Tally torn_updates;        // how often a process has died in the middle of an update
  Tally repaired_updates;
  FutexWord wake_word;         // wakes every process's budget monitor
  std::atomic<bool> stopping;  // a process is saying why the job must stop
  std::atomic<bool> stopped;
  std::array<char, 768> stop_line;  // for the launcher to print, once `stopped`
  std::atomic<bool> preloaded;      // some process has loaded the preload, even if none has joined
  std::atomic<bool> has_outsider;   // some process has failed to join, and runs unpaged
  // See last_warning.hpp.
  std::atomic<bool> owes_last_warning;
  std::atomic<bool> wants_last_warning;

  Tally processes;
  Tally faults;
  Tally stall_nanoseconds;    // in which some thread of a process waits, added up over processes
  Tally waiting_nanoseconds;  // added up over threads
  Tally engine_nanoseconds;   // processor time in faults and I/O threads
  // These two count whole pages, however they are stored. The third is what that overstates.
  Tally spill_read_bytes;
  Tally spill_written_bytes;
  Tally compression_saved_bytes;
  CodecTrials codec_trials;
  Tally peak_counted_bytes;
  Tally peak_live_bytes;
  Inquiry inquiry;
};

// One process. It holds the row's lock (row_locks.cpp) for as long as it lives; whoever gets that
// lock may clear the row.
struct alignas(64) Row {
  std::atomic<bool> taken;
  Tally process_id;
  Tally generation;            // counts how often the row has been cleared
  Tally frame_bytes;           // private frames
  Tally fixed_bytes;           // what it cannot give up: its pins and its floor
  Tally unpageable_bytes;      // what cannot be paged, less what came with a fork
  Tally shared_subpage_bytes;  // the part of its frames that the kernel counts as shared memory
  Tally expected_bytes;        // shared memory that is likely to be filled soon
  Tally claimed_bytes;         // room that threads wait for, or are filling in a call under way
  Tally live_bytes;            // of its blocks
  Tally promised_bytes;  // for the blocks since its last fork that are not lazy, and some to spare
  Tally wanted_bytes;    // the frames that it could use, until `wanted_until`
  Tally wanted_until;
  Tally heartbeat;  // when its budget monitor last ran; 0 if it has none, and so cannot shrink
  Tally monitor_thread;
  Tally mappings;      // the most that its engine may be taking
  Tally max_mappings;  // a new limit on those, from the launcher; else 0
  // No cheap figure shows the kernel's copy-on-write of unpageable memory. So until the launcher's
  // next survey, each page fault counts as the copy of one base page, up to `forked_bytes` in all.
  Tally forked_bytes;
  Tally faulted_bytes;
  Tally surveying_faulted_bytes;
  Tally surveyed_faulted_bytes;

  Tally asked_bytes;       // a further promise that is being decided
  Tally full_disk_answer;  // the last of `full_disk_requests` that it has answered
  // These differ while its ids are being changed, and are never reset.
  Tally updates_begun;
  Tally updates_ended;
};

}  // namespace ebbtide
