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

  bool reserve(Backing& backing) override;
  void release(const Backing& backing) override;
  Status save(Frame frame, SaveOptions options, Backing& backing) override;
  Status load(Frame frame, const Backing& backing) override;

  // The same for one subpage, whose checksum the caller keeps.
  Status save_part(const Backing& backing, std::size_t offset, std::span<const std::byte> part,
                   std::uint32_t& sum);
  Status load_part(const Backing& backing, std::size_t offset, std::span<std::byte> part,
                   std::uint32_t sum);

  // Whether the page is on the disk in a slot that no other process holds.
  bool is_private(const Backing& backing) const;
  bool is_nearly_full() const;
  Descriptor& descriptor() { return file_.descriptor(); }
  // The processor time that one pass over a page takes, as the checksums show it.
  sys::Nanoseconds scan_time() const { return scan_time_.value(); }

 private:
  Compression compression() const { return account_.ledger().settings().compression; }
  Status save_encoded(const std::byte* view, Backing& backing);
  Status load_encoded(std::byte* view, const Backing& backing);
  void count_unmoved(Tally& traffic, const Backing& backing);

  Backend& backend_;
  Account& account_;
  SpillFile file_;
  Compressor compressor_{file_};
  // For frames that the disk cannot reach. This lock is the innermost, and is held across I/O.
  Mutex bounce_lock_;
  MappedArray<std::byte> bounce_;
  RunningMedian scan_time_;
};

}  // namespace ebbtide
