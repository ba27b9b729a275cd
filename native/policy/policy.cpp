#include "policy/policy.hpp"

namespace ebbtide {

bool Policy::record_touch(Page& page, Address address, Access access, std::size_t frames,
                          bool is_sparse) {
  ++touches_;
  const bool has_contents =
      page.is_busy() ||
      (page.has_frame() ? !pages_.frame_holds_freed_data(page) : pages_.has_valid_backing(page));
  replacement.record_touch(page, has_contents, frames, is_sparse);
  if (!is_watching()) return false;

  if (!has_contents) SparseAccess::forget_evidence(page);
  const bool needed_the_disk =
      page.has_frame() ? page.queue() == Queue::kFetched
                       : page.backing.needs_transfer() && pages_.has_valid_backing(page);
  const EventKind kind = access == Access::kWrite ? EventKind::kWrite : EventKind::kRead;
  const bool was_planned = prediction.touched(kind, address, has_contents);
  if (page.queue() == Queue::kReady && page.backing.needs_transfer()) {
    sparse_access.record_page_read(page, pages_.index(page), true);  // it was written for nothing
  } else if (needed_the_disk) {
    const bool was_read_ahead =
        page.has_frame() || page.is_busy() || page.queue() == Queue::kRequested;
    sparse_access.record_page_read(page, pages_.index(page),
                                   is_sparse || !(was_planned || was_read_ahead));
  }
  return was_planned;
}

void Policy::record_pressure(sys::Nanoseconds now) {
  last_pressure_ = now;
  if (!std::exchange(is_under_pressure_, true)) prediction.want_plans(true);
}

void Policy::forget_old_pressure(sys::Nanoseconds now) {
  constexpr sys::Nanoseconds kQuietTime = 30 * sys::kSecond;
  if (!is_under_pressure_ || now - last_pressure_ < kQuietTime) return;
  is_under_pressure_ = false;
  prediction.want_plans(false);
  prediction.follower().follow({});
}

}  // namespace ebbtide
