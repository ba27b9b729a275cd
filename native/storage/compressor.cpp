#include "storage/compressor.hpp"

#include <algorithm>
#include <cstring>

namespace ebbtide {
namespace {

constexpr std::size_t kDiskBlock = 4 * kKiB;
// Output is written once there is this much, since a cloud volume limits calls as well as bytes.
constexpr std::size_t kWriteSize = 512 * kKiB;
constexpr std::size_t kSampleParts = 4, kSamplePart = 4 * kKiB;
constexpr std::size_t kSampleSize = kSampleParts * kSamplePart;
// Every method is tried on one page in this many.
constexpr std::size_t kPagesPerFullTrial = 16;
static_assert(kEncodings.size() == CodecTrials::kMethods);

}  // namespace

void Compressor::load_codecs(std::size_t page_size, Compression mode) {
  page_size_ = page_size;
  chunk_size_ = std::min(page_size, kLargestChunk);
  if (mode == Compression::kNever || page_size < kSampleSize || chunk_count() > kMaxChunks) return;
  codecs_.load();
  for (Workspace& workspace : compressors_) {
    const std::size_t output = kWriteSize + chunk_size_ + kDiskBlock + sizeof(ChunkSizes);
    if (!workspace.coder.open_for_encoding(codecs_, chunk_size_) ||
        !workspace.output.grow(output)) {
      return;
    }
  }
  for (Workspace& workspace : decompressors_) {
    if (!workspace.coder.open_for_decoding(codecs_, chunk_size_)) return;
  }
  mode_ = mode;
}

Status Compressor::save(const std::byte* page, Backing& backing) {
  if (mode_ == Compression::kNever || is_paused_) return {};
  const std::size_t page_number = pages_seen_++;
  contention_.fade();
  bool has_candidate = false;
  for (std::size_t method = 0; method < kEncodings.size(); ++method) {
    has_candidate = has_candidate || is_worth_a_trial(method, page_number);
  }
  if (!has_candidate) return {};
  Workspace& workspace = lock_one(compressors_, page_number);
  const Locked locked(workspace.lock, std::adopt_lock);
  const std::optional<Encoding> encoding = choose(page, page_number, workspace);
  return encoding ? write(*encoding, page, backing, workspace) : Status{};
}

void Compressor::count_repeated_word() {
  if (mode_ != Compression::kIfFaster || is_paused_) return;
  account_.ledger().totals().codec_trials.sampled_bytes += kSampleSize / kPagesPerFullTrial;
}

Status Compressor::load(std::byte* page, const Backing& backing) {
  EBBTIDE_TRY(file_.read(backing.place, 0, page, backing.bytes));
  Workspace& workspace = lock_one(decompressors_, backing.place);
  const Locked locked(workspace.lock, std::adopt_lock);
  return expand(page, backing, workspace) ? Status{} : Status{Failure::kChecksum};
}

Compressor::Workspace& Compressor::lock_one(Workspaces& workspaces, std::size_t hint) {
  for (Workspace& workspace : workspaces) {
    if (workspace.lock.try_lock()) return workspace;
  }
  Workspace& workspace = workspaces[hint % workspaces.size()];
  workspace.lock.lock();
  return workspace;
}

// The time to compress some data, write it, read it back and expand it. Busy processors make the
// disk seem slow, so the codec's time includes waiting for them too.
double Compressor::round_trip_time(std::size_t stored_bytes,
                                   sys::Nanoseconds compression_time) const {
  return 2 * static_cast<double>(stored_bytes) * file_.speed().nanoseconds_per_byte() +
         kWithDecompression * contention_.factor() * static_cast<double>(compression_time);
}

// A method is skipped if it is usually slower than the disk even at a ratio of four. Now and then
// each is tried anyway, to keep its time current.
bool Compressor::is_worth_a_trial(std::size_t method, std::size_t page_number) const {
  if (!can_encode(codecs_, kEncodings[method])) return false;
  if (mode_ == Compression::kAlways) return page_number % kEncodings.size() == method;
  return page_number % kPagesPerFullTrial == 0 ||
         round_trip_time(kSampleSize / 4, sample_times_[method].value()) <
             round_trip_time(kSampleSize, 0);
}

// Times each method on a sample of the page, and picks the one with the quickest round trip.
std::optional<Encoding> Compressor::choose(const std::byte* page, std::size_t page_number,
                                           Workspace& workspace) {
  std::byte* const sample = workspace.output.data();
  for (std::size_t part = 0; part < kSampleParts; ++part) {
    const std::size_t middle = (2 * part + 1) * page_size_ / (2 * kSampleParts);
    std::memcpy(sample + part * kSamplePart, page + round_down(middle, kSamplePart), kSamplePart);
  }
  // A small gain is not worth the processor time, which the program may need.
  double best_time = 0.8 * round_trip_time(kSampleSize, 0);
  std::optional<Encoding> best;
  CodecTrials& trials = account_.ledger().totals().codec_trials;
  const bool is_counted = mode_ == Compression::kIfFaster && page_number % kPagesPerFullTrial == 0;
  if (is_counted) trials.sampled_bytes += kSampleSize;
  for (std::size_t method = 0; method < kEncodings.size(); ++method) {
    if (!is_worth_a_trial(method, page_number)) {
      if (is_counted) trials.methods[method].packed_bytes += kSampleSize;  // its codec is missing
      continue;
    }
    const sys::Nanoseconds start = sys::thread_time();
    const std::size_t size =
        encode(kEncodings[method], {sample, kSampleSize}, sample + kSampleSize, workspace);
    const sys::Nanoseconds spent = sys::thread_time() - start;
    sample_times_[method].add(spent);
    if (is_counted) {
      trials.methods[method].packed_bytes += static_cast<std::int64_t>(size);
      trials.methods[method].nanoseconds += spent;
    }
    const double time = round_trip_time(size, spent);
    if (time >= best_time && mode_ != Compression::kAlways) continue;
    best_time = time;
    best = kEncodings[method];
  }
  return best;
}

// Returns the stored size, which equals the chunk's own only if the chunk is stored as it is.
std::size_t Compressor::encode(Encoding encoding, std::span<const std::byte> from, std::byte* to,
                               Workspace& workspace) const {
  const std::size_t size =
      ebbtide::encode(codecs_, workspace.coder, encoding, from, {to, from.size() - 1});
  if (size != 0) return size;
  std::memcpy(to, from.data(), from.size());
  return from.size();
}

Status Compressor::write(Encoding encoding, const std::byte* page, Backing& backing,
                         Workspace& workspace) {
  std::byte* const output = workspace.output.data();
  ChunkSizes sizes;
  std::size_t written = 0, pending = 0;
  for (std::size_t chunk = 0; chunk < chunk_count(); ++chunk) {
    if (pending >= kWriteSize) {
      const std::size_t whole = round_down(pending, kDiskBlock);
      EBBTIDE_TRY(file_.write(backing.place, written, output, whole));
      written += whole;
      pending -= whole;
      std::memcpy(output, output + whole, pending);
    }
    contention_.time([&] {
      sizes[chunk] =
          encode(encoding, {page + chunk * chunk_size_, chunk_size_}, output + pending, workspace);
    });
    pending += sizes[chunk];
  }
  const std::size_t table = chunk_count() * sizeof sizes[0];
  const std::size_t last = round_up(pending + table, kDiskBlock);
  if (written + last >= page_size_) return {};  // the sample was misleading
  std::memcpy(output + last - table, sizes.data(), table);
  EBBTIDE_TRY(file_.write(backing.place, written, output, last));
  backing.encoding = encoding;
  backing.bytes = written + last;
  return {};
}

// No stored chunk is longer than its place in the page. So expanding one overwrites only itself and
// later chunks, which are done.
bool Compressor::expand(std::byte* page, const Backing& backing, Workspace& workspace) const {
  ChunkSizes sizes;
  const std::size_t table = chunk_count() * sizeof sizes[0];
  std::memcpy(sizes.data(), page + backing.bytes - table, table);
  std::size_t end = 0;
  for (const std::uint32_t size : std::span(sizes).first(chunk_count())) {
    if (size > chunk_size_) return false;
    end += size;
  }
  for (std::size_t chunk = chunk_count(); chunk-- > 0;) {
    end -= sizes[chunk];
    std::byte* const place = page + chunk * chunk_size_;
    if (sizes[chunk] == chunk_size_) {
      std::memmove(place, page + end, chunk_size_);
    } else if (!decode(codecs_, workspace.coder, backing.encoding, {page + end, sizes[chunk]},
                       {place, chunk_size_})) {
      return false;
    }
  }
  return true;
}

}  // namespace ebbtide
