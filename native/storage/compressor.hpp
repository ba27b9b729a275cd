// Compresses a page into the front of its slot, if that is measured to be faster than the disk.
//
// A page is cut into chunks, which are stored back to back. A chunk that does not shrink is stored
// as it is. Padding to a disk block follows, and last the stored size of each chunk. So a page is
// read into its own frame with one call, and expanded there from the last chunk to the first.
//
// Any thread may call, without the residency lock. The workspaces' locks are innermost, and a
// compressing thread holds one across its writes. Everything but load_codecs() is signal-safe.
#pragma once

#include <optional>

#include "platform/contention.hpp"
#include "platform/median.hpp"
#include "storage/encoding.hpp"
#include "storage/spill_file.hpp"

namespace ebbtide {

class Compressor {
 public:
  Compressor(SpillFile& file, Contention& contention, Account& account)
      : file_(file), contention_(contention), account_(account) {}
  // Until this has returned, no page is compressed.
  void load_codecs(std::size_t page_size, Compression mode);
  // Null until then.
  const Codecs* codecs() const { return mode_ == Compression::kNever ? nullptr : &codecs_; }
  // While paused it compresses nothing, and so touches no workspace for that.
  void pause(bool is_paused) { is_paused_ = is_paused; }

  // Sets the backing's encoding and size if it has written the page, and else leaves it raw.
  Status save(const std::byte* page, Backing& backing);
  // For a page that takes no room at all, which the trials must not leave out.
  void count_repeated_word();
  // The caller checks the result against the page's checksum.
  Status load(std::byte* page, const Backing& backing);

 private:
  static constexpr std::size_t kLargestChunk = 64 * kKiB, kMaxChunks = 1024;
  using ChunkSizes = std::array<std::uint32_t, kMaxChunks>;

  struct Workspace {
    Mutex lock;
    Coder coder;
    MappedArray<std::byte> output;  // only for compression
  };
  // Each compressor takes most of a megabyte from the budget once it is used, so there are few.
  using Workspaces = std::array<Workspace, 3>;

  static Workspace& lock_one(Workspaces& workspaces, std::size_t hint);
  double round_trip_time(std::size_t stored_bytes, sys::Nanoseconds compression_time) const;
  bool is_worth_a_trial(std::size_t method, std::size_t page_number) const;
  std::optional<Encoding> choose(const std::byte* page, std::size_t page_number,
                                 Workspace& workspace);
  std::size_t encode(Encoding encoding, std::span<const std::byte> from, std::byte* to,
                     Workspace& workspace) const;
  Status write(Encoding encoding, const std::byte* page, Backing& backing, Workspace& workspace);
  bool expand(std::byte* page, const Backing& backing, Workspace& workspace) const;
  std::size_t chunk_count() const { return page_size_ / chunk_size_; }

  SpillFile& file_;
  Contention& contention_;
  Account& account_;
  Codecs codecs_;
  std::atomic<Compression> mode_{Compression::kNever};  // stored last, when all else is ready
  std::atomic<bool> is_paused_{false};
  std::size_t page_size_ = 0;
  std::size_t chunk_size_ = 0;
  Workspaces compressors_;
  Workspaces decompressors_;
  std::atomic<std::size_t> pages_seen_{0};
  std::array<RunningMedian, kEncodings.size()> sample_times_;
};

}  // namespace ebbtide
