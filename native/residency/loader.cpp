#include "residency/loader.hpp"

namespace ebbtide {

using Stall = StallMeter::Stall;

bool Loader::is_accessible(const Page& page, Access access) {
  if (page.state() == State::kForeign || page.is_writable()) return true;
  return access == Access::kRead &&
         (page.state() == State::kAttached || page.state() == State::kLent);
}

Status Loader::make_accessible(Page& page, Access access) {
  for (int recoveries = 0;;) {
    if (page.is_busy() || pages_.is_forking()) {
      const Stall stall(stalls_);
      pages_.wait_until_usable(page);
    }
    if (is_accessible(page, access)) break;
    const Status status = take_one_step(page, access);
    if (!status.ok() && !reclaimer_.recover_mappings(status, recoveries)) return status;
  }
  if (page.has_frame()) pages_.enqueue_as_used(page);
  return {};
}

Status Loader::take_one_step(Page& page, Access access) {
  if (page.is_out_of_reach()) return attach(page, access);
  if (page.state() == State::kLent) return copy_on_write(page);
  if (page.state() == State::kAttached) {
    if (page.is_fork_shared() && !shares_.make_private(page)) return copy_on_write(page);
    EBBTIDE_TRY(pages_.protect(page, Access::kWrite));
    storage_.mark_dirty_and_release(page);
    return {};
  }
  if (page.state() == State::kAbsent && access == Access::kRead && lend_zeros(page)) return {};
  const Stall stall(stalls_);
  return fill(page, std::nullopt);
}

// A clean page is read-only until its first write, so that it can be dropped without a transfer.
// While tracing, so is a dirty one, because at another budget it might have been clean.
Status Loader::attach(Page& page, Access access) {
  const bool is_writable =
      !page.is_fork_shared() &&
      (access == Access::kWrite || (page.is_dirty() && !policy_.prediction.is_tracing()));
  EBBTIDE_TRY(pages_.attach(page, is_writable ? Access::kWrite : Access::kRead));
  if (is_writable) storage_.mark_dirty_and_release(page);
  return {};
}

bool Loader::lend_zeros(Page& page) {
  constexpr std::size_t kMaxLent = 512;  // each can cost a page table and a mapping
  if (page.backing.kind != Backing::Kind::kZeros || !pages_.has_valid_backing(page)) return false;
  if (pages_.size(Queue::kLentZeros) >=
      std::clamp<std::size_t>(frames_.max_units() / 4, 4, kMaxLent)) {
    Page& oldest = *pages_.oldest(Queue::kLentZeros);
    if (oldest.is_pinned() || !pages_.withdraw_zeros(oldest).ok()) {
      pages_.enqueue(oldest, Queue::kLentZeros);
    }
  }
  return pages_.lend_zeros(page);
}

Status Loader::fill(Page& page, std::optional<Frame> frame) {
  const Pages::Busy busy(pages_, page);
  if (!frame) EBBTIDE_TRY(reclaimer_.obtain_frame(frame.emplace()));
  const bool is_split = page.state() == State::kSplit;
  if (!is_split && page.backing.needs_transfer()) subpages_.record_page_read();
  const Status loaded = is_split ? subpages_.join(page, *frame) : storage_.load(page, *frame);
  if (!loaded.ok()) {
    frames_.keep_idle(*frame);
    return loaded;
  }
  policy_.replacement.record_fetch(page);
  pages_.enqueue(page, Queue::kFetched);
  return {};
}

// Gives a lent or fork-shared page a frame of its own. The page stays readable throughout.
Status Loader::copy_on_write(Page& page) {
  const Stall stall(stalls_);
  const Queue queue = page.queue();
  const Frame shared_frame = page.frame();
  if (const Status copied = attach_private_copy(page); !copied.ok()) {
    pages_.enqueue(page, queue);
    return copied;
  }
  if (page.is_fork_shared()) shares_.release(page, shared_frame);
  storage_.mark_dirty_and_release(page);
  pages_.enqueue_as_used(page);
  return {};
}

Status Loader::attach_private_copy(Page& page) {
  const Pages::Busy busy(pages_, page);
  Frame frame = 0;
  EBBTIDE_TRY(reclaimer_.obtain_frame(frame));
  Status status = storage_.copy_visible_contents(page, frame);
  if (status.ok()) status = pages_.attach_copy(page, frame);
  if (!status.ok()) frames_.keep_idle(frame);
  return status;
}

}  // namespace ebbtide
