// Opening and closing a device, its budget and its totals.
#include "device/device.hpp"

#include <algorithm>
#include <cassert>

#include "platform/memory.hpp"
#include "platform/thread.hpp"

namespace ebbtide {

Device::~Device() {
  if (pool_) {
    close();
  } else if (!host_cache_.empty()) {
    driver_->free_host(bytes_at(host_cache_.start), host_cache_.size);
  }
}

Status Device::open(const DeviceConfig& config) {
  assert(pool_ == nullptr);
  traits_ = driver_->traits();
  page_size_ = config.page_size != 0 ? config.page_size : traits_.page_size;
  budget_pages_ = config.budget / page_size_;
  if (budget_pages_ == 0 || !std::has_single_bit(page_size_) ||
      page_size_ < traits_.smallest_page_size) {
    return {Failure::kMapping, EINVAL};
  }
  budget_requests_.add(budget());
  if (!is_opening_process_.grow(1)) return {Failure::kMapping, ENOMEM};
  is_opening_process_[0] = true;
  const Range flag_page{address_of(is_opening_process_.data()), sys::page_size()};
  if (sys::advise(flag_page, MADV_WIPEONFORK) < 0) opening_process_id_ = sys::process_id();

  JobSettings settings;
  settings.max_budget = static_cast<std::int64_t>(budget());
  settings.page_size = static_cast<std::int64_t>(page_size_);
  settings.slots = std::min<std::size_t>(config.spill_bytes / page_size_, INT32_MAX);
  std::string_view(config.spill_path)
      .copy(settings.spill_path.data(), settings.spill_path.size() - 1);
  settings.direct_io_is_buffered = config.direct_io_is_buffered;
  EBBTIDE_TRY(ledger_.create(settings));

  // One page of the lower tiers stays free: loading a page needs a place for the one it replaces.
  const std::size_t lower_pages = config.host_cache_bytes / page_size_ + settings.slots;
  lower_tier_bytes_ = (std::max<std::size_t>(lower_pages, 1) - 1) * page_size_;
  EBBTIDE_TRY(reserve_space(config));
  if (!caller_pins_.open(space_, page_size_)) return {Failure::kMapping, ENOMEM};

  if (const std::size_t size = round_down(config.host_cache_bytes, page_size_); size != 0) {
    std::byte* memory = nullptr;
    EBBTIDE_TRY(driver_->allocate_host(size, memory));
    host_cache_ = {address_of(memory), size};
  }
  ResidencyConfig paging;
  paging.parks_unpinned = config.parks_unpinned;
  paging.host_cache = host_cache_;
  residency_ = std::make_unique<Residency>(driver_->memory(), ledger_);
  EBBTIDE_TRY(residency_->open(paging));
  pool_ = std::make_unique<Pool>(PoolConfig{
      space_, config.growth_unit, config.persistent_growth_unit, traits_.alignment, this});
  return {};
}

// Unused addresses cost no memory, so the space is large. It is bounded because many devices must
// fit in one process, and is halved for as long as the driver refuses it.
Status Device::reserve_space(const DeviceConfig& config) {
  constexpr std::size_t kMaxPages = std::size_t{1} << 24;
  const std::size_t wanted = std::clamp(2 * capacity(), 256 * kGiB, 8 * kTiB);
  const std::size_t min_size = 2 * budget();
  std::size_t size = std::min(std::max(wanted, 4 * budget()), kMaxPages * page_size_);
  while (true) {
    const Status status = driver_->reserve({.page_size = page_size_,
                                            .space_bytes = round_up(size, page_size_),
                                            .max_frames = budget_pages_ + 1,
                                            .numa_node = config.numa_node});
    if (status.ok()) break;
    size /= 2;
    if (size < min_size) return status;
  }
  space_ = driver_->memory().space();
  return {};
}

void Device::close() {
  if (is_forked()) return;
  std::vector<pthread_t> threads;
  {
    const Locked locked(lock_);
    if (std::exchange(closed_, true)) {
      while (!close_finished_) activity_ended_.wait(lock_);
      return;
    }
    while (calls_under_way_ != 0) activity_ended_.wait(lock_);
    for (StreamId stream = 1; stream <= streams_.max_id(); ++stream) {
      static_cast<void>(wait_and_close(stream));  // a stream that has failed runs nothing more
    }
    threads.swap(io_threads_);
  }
  residency_->stop_io_threads();
  for (const pthread_t thread : threads) pthread_join(thread, nullptr);
  residency_->spill_file().truncate(0);
  if (!host_cache_.empty()) driver_->free_host(bytes_at(host_cache_.start), host_cache_.size);
  residency_->release_spare(SIZE_MAX);
  staging_.close();
  const Locked locked(lock_);
  close_finished_ = true;
  activity_ended_.notify_all();
}

// If no thread can be started, everything still works on the callers' threads.
void Device::start_io_threads() {
  const auto body = [](void* residency) -> void* {
    static_cast<Residency*>(residency)->run_io_thread();
    return nullptr;
  };
  while (std::ssize(io_threads_) < Residency::kIoThreads && !closed_) {
    const std::optional<pthread_t> thread = start_thread(body, residency_.get());
    if (!thread) return;
    io_threads_.push_back(*thread);
  }
}

// Shrinking releases the lock, so calls can overlap. They cannot take turns, as one may be waiting
// for a stream whose task is the other. So a call that fails withdraws only its own request.
Outcome Device::set_budget(std::size_t bytes) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  bytes = round_down(bytes, page_size_);
  if (bytes == 0 || bytes > static_cast<std::size_t>(ledger_.settings().max_budget)) {
    return Refusal::kInvalid;
  }
  if (caller_pins_.pages() * page_size_ > bytes) return Refusal::kOverBudget;
  if (occupied_bytes_ - pool_->stats().held_bytes > bytes + lower_tier_bytes_) {
    return Refusal::kOverCapacity;
  }
  const BudgetRequests::Id request = budget_requests_.add(bytes);
  publish_budget();
  const Outcome outcome = shrink_to_budget();
  if (outcome.ok()) {
    budget_requests_.succeeded(request);
  } else {
    budget_requests_.failed(request);
  }
  publish_budget();
  return outcome;
}

void Device::publish_budget() {
  const std::size_t bytes = budget_requests_.in_force();
  budget_pages_ = bytes / page_size_;
  ledger_.set_budget(static_cast<std::int64_t>(bytes), 0);
}

Outcome Device::shrink_to_budget() {
  while (residency_->stats().frame_bytes > budget()) {
    // Threads may have pinned that much under another request, which has since failed.
    if (caller_pins_.pages() > budget_pages_) return Refusal::kOverBudget;
    const std::optional<StreamPoint> point = streams_.oldest_pin();
    if (point && residency_->stats().pinned_bytes > budget()) {
      EBBTIDE_CHECK(wait_for_point(*point, WaitMode::kBlock));
    }
    start_io_threads();
    const Unlocked unlocked(lock_);
    EBBTIDE_CHECK(residency_->rebalance(true));
  }
  return {};
}

Outcome Device::stats(DeviceStats& stats) {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  stats.pool = pool_->stats();
  stats.pool.live_blocks += adopted_without_pages_ - shared_pages_.size();
  stats.residency = residency_->stats();
  const JobTotals& totals = ledger_.totals();
  stats.peak_frame_bytes = totals.peak_counted_bytes;
  stats.spilled_bytes = totals.slots.claimed * page_size_;
  stats.spill_read_bytes = totals.spill_read_bytes;
  stats.spill_written_bytes = totals.spill_written_bytes;
  return {};
}

Outcome Device::reset_peaks() {
  const Call call(*this);
  EBBTIDE_CHECK(call.check_open());
  poll();
  pool_->reset_peaks();
  ledger_.totals().peak_counted_bytes = 0;
  raise_to(ledger_.totals().peak_counted_bytes, ledger_.counted_bytes());
  return {};
}

const char* Device::check() {
  const Call call(*this);
  if (!call.check_open().ok()) return nullptr;
  const char* broken = pool_->check();
  return broken != nullptr ? broken : residency_->check();
}

}  // namespace ebbtide
