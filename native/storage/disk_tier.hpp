// The tier in the spill file. Everything that is read back is checked against its checksum.
#pragma once

#include <span>

#include "platform/median.hpp"
#include "storage/compressor.hpp"
#include "storage/tier.hpp"

namespace ebbtide {

class DiskTier final : public Tier {
 public:
  DiskTier(Backend& backend, Account& account)
      : backend_(backend), account_(account), file_(account) {}
  Status open();
  // See Codecs::load(). It needs no lock.
  void load_codecs() { compressor_.load_codecs(backend_.page_size(), compression()); }
  void pause_codecs(bool is_paused) { compressor_.pause(is_paused); }

  bool reserve(Backing& backing) override;
  void release(const Backing& backing) override;
  Status save(Frame frame, bool is_fork_shared, Backing& backing) override;
  Status load(Frame frame, const Backing& backing) override;

  // Whether the page is on the disk in a slot that no other process holds.
  bool is_private(const Backing& backing) const;
  bool is_nearly_full() const;
  // Of the whole job.
  std::size_t claimed_bytes() const {
    return account_.ledger().totals().slots.claimed * backend_.page_size();
  }
  SpillFile& file() { return file_; }
  const DiskSpeed& speed() const { return file_.speed(); }
  Contention& contention() { return contention_; }
  const Codecs* codecs() const { return compressor_.codecs(); }
  Compression compression() const { return account_.ledger().settings().compression; }
  // The job's figures count contents at their full size, and apart from that what was not moved.
  void count_unmoved(bool was_written, std::size_t bytes);
  Descriptor& descriptor() { return file_.descriptor(); }
  // The processor time that one pass over a page takes, as the checksums show it.
  sys::Nanoseconds scan_time() const { return scan_time_.value(); }

 private:
  Status save_encoded(const std::byte* view, Backing& backing);
  Status load_encoded(std::byte* view, const Backing& backing);

  Backend& backend_;
  Account& account_;
  SpillFile file_;
  Contention contention_;
  Compressor compressor_{file_, contention_, account_};
  // For frames that the disk cannot reach. This lock is the innermost, and is held across I/O.
  Mutex bounce_lock_;
  MappedArray<std::byte> bounce_;
  RunningMedian scan_time_;
};

}  // namespace ebbtide
