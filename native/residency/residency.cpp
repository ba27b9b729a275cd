#include "residency/residency.hpp"

namespace ebbtide {

ResidencyStats Residency::stats() {
  const Locked locked(pages.lock());
  evictor.collect_frees();
  const std::size_t whole = frames.count() - frames.subpage_frames() + frames.fork_shared();
  const std::size_t in_subpages = subpages.resident() * subpages.size();
  return {.frame_bytes = whole * pages.page_size() + in_subpages + subpages.store().bytes(),
          .shared_bytes = subpages.traits().is_shared_memory ? in_subpages : 0,
          .spare_bytes = frames.spare() * pages.page_size(),
          .pinned_bytes = pages.pinned_count() * pages.page_size(),
          .cached_bytes = storage.cached_bytes(),
          .touches = policy.touches(),
          .is_paging = policy.is_under_pressure() && !storage.disk().is_nearly_full()};
}

Status Residency::rebalance(bool waits) {
  const Locked locked(pages.lock());
  EBBTIDE_TRY(reclaimer.rebalance(waits));
  check_if_due();
  return {};
}

std::size_t Residency::release_spare(std::size_t bytes) {
  const Locked locked(pages.lock());
  std::size_t released = 0;
  for (; released < bytes; released += pages.page_size()) {
    const std::optional<Frame> frame = evictor.take_spare_frame();
    if (!frame) break;
    frames.destroy(*frame);
  }
  return released;
}

void Residency::reap() {
  const Locked locked(pages.lock());
  account.ledger().reap(account.index());
}

std::size_t Residency::mappings() {
  const Locked locked(pages.lock());
  return Frames::kMappingsPerUnit * reclaimer.mapped_units();
}

void Residency::limit_mappings(std::size_t max_mappings) {
  const Locked locked(pages.lock());
  frames.limit_units(max_mappings / Frames::kMappingsPerUnit);
  backend.hold_spare_mappings();
  if (reclaimer.has_too_many_mappings()) io_signal.wake_one();
}

bool Residency::give_up_mappings() {
  const Locked locked(pages.lock());
  int attempts = 0;
  return reclaimer.recover_mappings({Failure::kMapping, ENOMEM}, attempts);
}

void Residency::run_io_thread() {
  const Locked locked(pages.lock());
  io_threads.run_until_stopped();
}

void Residency::stop_io_threads() {
  const Locked locked(pages.lock());
  io_threads.stop();
}

void Residency::do_background_work() {
  const Locked locked(pages.lock());
  io_threads.run_until_idle();
}

void Residency::watch() {
  const Locked locked(pages.lock());
  policy.record_pressure(sys::now());
}

Status Residency::start_prediction(const char* path, bool tracing) {
  const Locked locked(pages.lock());
  if (prediction().is_started()) return {};
  Journal& journal = prediction().journal();
  EBBTIDE_TRY(path == nullptr ? journal.open_private() : journal.open(path, account.index()));
  prediction().start(tracing);
  prediction().want_plans(policy.is_under_pressure());
  return {};
}

Status Residency::before_fork(std::int64_t copy_bytes) {
  pages.lock().lock();
  pages.begin_fork();
  evictor.collect_frees();
  EBBTIDE_TRY(subpage_saver.flush_all());  // their slots are about to be shared
  reclaimer.make_room_for_fork(copy_bytes / static_cast<std::int64_t>(pages.page_size()) +
                               static_cast<std::int64_t>(config.floor));
  EBBTIDE_TRY(account.take_child_row());
  shares.share_all();
  account.open_child_row(copy_bytes);
  return {};
}

void Residency::after_fork_in_parent() {
  account.leave_child_row();
  pages.end_fork();
  pages.lock().unlock();
}

void Residency::after_fork_in_child() {
  account.become_child();
  spill_file().forget_users();
  io_signal.forget_threads();
  backend.after_fork_in_child();
  batches.forget_transfers();
  loader.stalls().forget_threads();
  gate.forget_threads();
  solo_gate.forget_threads();
  policy.prediction.forget();
  policy.livelock_guard = {};
  pages.forget_other_threads();
  pages.end_fork();
  frames.publish_fixed_frames();
  pages.lock().unlock();
}

const char* Residency::check() {
  const Locked locked(pages.lock());
  pages.wait_until_none_busy();
  return ResidencyParts::check();
}

void Residency::keep_checking(void (*on_verdict)(const char*)) {
  const Locked locked(pages.lock());
  on_verdict_ = on_verdict;
}

// A check visits every page, so a larger table is checked less often.
void Residency::check_if_due() {
  if (on_verdict_ == nullptr || ++calls_since_check_ < occupancy().pages_ever() / 4096) return;
  if (pages.busy_count() != 0 || pages.is_forking()) return;
  calls_since_check_ = 0;
  on_verdict_(ResidencyParts::check());
}

}  // namespace ebbtide
