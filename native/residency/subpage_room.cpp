#include "residency/subpage_room.hpp"

namespace ebbtide {
namespace {

// Several threads' instructions must get all their operands at once.
constexpr std::size_t kFewest = 16;

}  // namespace

std::int64_t SubpageRoom::spare_bytes() const {
  const std::size_t used = subpages_.resident() * bytes_each() + subpages_.store().bytes();
  return static_cast<std::int64_t>(frames_.subpage_frames() * pages_.page_size() - used);
}

std::size_t SubpageRoom::free() const {
  const std::size_t mappable = max_by_mappings();
  // A frame that must go is not filled again while it is being emptied.
  const std::size_t leaving = holds_too_many_frames() ? pages_.page_size() : 0;
  return std::min(
      std::max<std::int64_t>(spare_bytes() - static_cast<std::int64_t>(leaving), 0) / bytes_each(),
      mappable - std::min(mappable, subpages_.resident()));
}

std::size_t SubpageRoom::capacity() const {
  const std::size_t to_come = may_take_frame() ? max_frames() - frames_.subpage_frames() : 0;
  return std::min(subpages_.resident() + free() + to_come * pages_.page_size() / bytes_each(),
                  max_by_mappings());
}

std::size_t SubpageRoom::reserve() const {
  return std::min(subpages_.resident() / 16, 3 * SubpageBatch::kMaxItems);
}

std::size_t SubpageRoom::max_by_mappings() const {
  if (!subpages_.traits().takes_mappings) return SIZE_MAX;
  return std::min<std::size_t>(config_.max_mapped_subpages,
                               std::max<std::int64_t>(frames_.units_left(), kFewest));
}

bool SubpageRoom::has_too_many_mappings() const {
  return static_cast<std::int64_t>(subpages_.mapped_units()) >
         std::max<std::int64_t>(frames_.units_left(), kFewest);
}

// A resident subpage keeps its slot too, which a job that fills its disk cannot afford.
bool SubpageRoom::may_split_another() const {
  const std::size_t splits = subpages_.table().splits();
  const bool can_map = subpages_.traits().takes_mappings ||
                       static_cast<std::int64_t>(splits + splits / 8) < frames_.units_left();
  return can_map && !subpages_.table().is_full() &&
         splits < kSplitsPerFrame * std::max(max_frames(), 2 * config_.floor) &&
         !disk_.is_nearly_full();
}

// Whole pages keep the floor and a sixteenth of the frames, for streams that run at the same time.
std::size_t SubpageRoom::max_frames() const {
  const std::size_t allowed =
      std::max<std::int64_t>(static_cast<std::int64_t>(frames_.count()) + frames_.allowance(), 0);
  const std::size_t unpinned = allowed - std::min(allowed, pages_.pinned_count());
  return std::max(unpinned - std::min(unpinned, config_.floor + unpinned / 16),
                  6 * kFewest * bytes_each() / pages_.page_size() + 1);
}

bool SubpageRoom::may_take_frame() const {
  const std::size_t held = subpages_.resident() + free();
  if (held >= max_by_mappings() || frames_.subpage_frames() >= max_frames()) return false;
  return held < kFewest || !is_idler_than_pages(2);
}

// Compares the next victims: the oldest subpage's page, and the idlest of the hot whole pages.
// Subpages use their memory better, so they win where both are used in one loop.
bool SubpageRoom::is_idler_than_pages(std::size_t factor) const {
  SubpageTable& table = subpages_.table();
  if (table.oldest() == SubpageTable::kNone) return false;
  const Replacement& replacement = policy_.replacement;
  return replacement.clock() - table.entry_of(table.oldest()).used_at >
         factor * std::max<std::size_t>(replacement.longest_hot_absence(), frames_.evictable());
}

void SubpageRoom::take_or_leave(Frame frame) {
  if (spare_bytes() < 0) {
    frames_.convert_to_subpage_frame(frame);
  } else {
    frames_.keep_idle(frame);
  }
}

bool SubpageRoom::should_yield() const {
  return frames_.subpage_frames() != 0 && (has_surplus() || is_idler_than_pages(3) ||
                                           disk_.is_nearly_full() || holds_too_many_frames());
}

bool SubpageRoom::has_surplus() const {
  const std::size_t kept = subpages_.resident() == 0 ? 0 : 2 * reserve() + SubpageBatch::kMaxItems;
  return spare_bytes() >= static_cast<std::int64_t>(pages_.page_size() + kept * bytes_each());
}

bool SubpageRoom::release_frame() {
  if (spare_bytes() < static_cast<std::int64_t>(pages_.page_size())) return false;
  frames_.release_subpage_frame();
  return true;
}

void SubpageRoom::release_surplus() {
  while (has_surplus()) frames_.release_subpage_frame();
}

bool SubpageRoom::may_store() const {
  return disk_.codecs() != nullptr && subpages_.store().has_room() && !disk_.is_nearly_full() &&
         frames_.can_afford_codecs() && !pages_.is_forking();
}

std::int64_t SubpageRoom::store_bytes_left() const {
  const std::size_t limit = policy_.store_share.limit(max_frames() * pages_.page_size());
  return static_cast<std::int64_t>(limit - subpages_.store().bytes());
}

StoreUse SubpageRoom::store_use() const {
  return {max_frames() * pages_.page_size(), subpages_.store().bytes(), disk_.claimed_bytes()};
}

bool SubpageRoom::is_sweep_due() const {
  const CompressedStore& store = subpages_.store();
  return store.bytes() >= pages_.page_size() &&
         policy_.store_rent.is_due({account_.ledger().totals().stall_nanoseconds,
                                    disk_.claimed_bytes(),
                                    static_cast<double>(store.entries() * subpages_.size()) /
                                        static_cast<double>(store.bytes()),
                                    disk_.speed().nanoseconds_per_byte()});
}

}  // namespace ebbtide
