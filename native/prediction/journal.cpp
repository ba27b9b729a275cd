#include "prediction/journal.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cassert>
#include <utility>

#include "platform/descriptor.hpp"
#include "platform/memory.hpp"

namespace ebbtide {

struct Journal::Shared {
  struct PlanBuffer {
    std::uint64_t first_tick;
    std::uint32_t ticks, use_count;
    std::array<std::uint32_t, kMaxTicks> first_uses;
    std::array<PlannedUse, kMaxUses> uses;
  };

  alignas(64) std::atomic<std::uint64_t> head;
  // The head when the present process took over. An unfinished event below it has a dead writer.
  std::atomic<std::uint64_t> head_at_takeover;
  std::atomic<std::uint64_t> lost;
  std::atomic<std::uint32_t> taken;
  std::atomic<bool> wanted;
  alignas(64) std::atomic<std::uint64_t> tail;
  std::atomic<std::uint32_t> offered;
  alignas(64) std::array<Event, kEvents> events;
  // The engine reads the buffer that it took, while the planner writes the other.
  std::array<PlanBuffer, 2> plan_buffers;
};

std::size_t Journal::file_bytes() { return round_up(sizeof(Shared), kMiB); }

Status Journal::open(const char* path, std::size_t index) {
  close();
  Descriptor file;
  EBBTIDE_TRY(status_of(file.open(path, O_RDWR), Failure::kLedger));
  struct stat found{};
  long start = -ERANGE;
  if (file.stat(found) == 0 &&
      static_cast<std::size_t>(found.st_size) >= (index + 1) * file_bytes()) {
    start = file.map(file_bytes(), static_cast<std::int64_t>(index * file_bytes()));
  }
  EBBTIDE_TRY(status_of(start, Failure::kMapping));
  shared_ = reinterpret_cast<Shared*>(start);
  return {};
}

Status Journal::open_private() {
  close();
  shared_ = static_cast<Shared*>(sys::map_private(file_bytes()));
  return is_open() ? Status{} : Status{Failure::kMapping, ENOMEM};
}

void Journal::close() {
  if (is_open()) sys::unmap(std::exchange(shared_, nullptr), file_bytes());
}

void Journal::begin() {
  assert(is_open());
  shared_->head_at_takeover = shared_->head.load();
  shared_->taken = shared_->offered.load();
  shared_->wanted = false;
}

bool Journal::record(EventKind kind, Range range, std::uint32_t site) {
  assert(is_open());
  std::uint64_t position = shared_->head.load(std::memory_order_relaxed);
  do {
    // This is compared as signed, because the reader may have passed a stale `position`.
    const std::uint64_t unread = position - shared_->tail.load(std::memory_order_acquire);
    if (static_cast<std::int64_t>(unread) >= static_cast<std::int64_t>(kEvents)) {
      ++shared_->lost;
      return false;
    }
  } while (!shared_->head.compare_exchange_weak(position, position + 1, std::memory_order_relaxed));
  Event& event = shared_->events[position % kEvents];
  event.address = range.start;
  event.size = range.size;
  event.stamp = static_cast<std::uint64_t>(sys::now() / 1000) << 8 | static_cast<unsigned>(kind);
  event.site = site;
  std::atomic_ref(event.sequence).store(position + 1, std::memory_order_release);
  return true;
}

std::size_t Journal::unread() const {
  const std::uint64_t tail = shared_->tail;
  return shared_->head - tail;
}

void Journal::want_plans(bool wanted) { shared_->wanted = wanted; }

std::optional<Plan> Journal::take_plan() {
  const std::uint32_t offered = shared_->offered.load(std::memory_order_acquire);
  if (offered == shared_->taken.load(std::memory_order_relaxed)) return std::nullopt;
  const Shared::PlanBuffer& buffer = shared_->plan_buffers[offered % 2];
  const Plan plan{
      buffer.first_tick,
      std::span(buffer.first_uses).first(std::min<std::size_t>(buffer.ticks, kMaxTicks)),
      std::span(buffer.uses).first(std::min<std::size_t>(buffer.use_count, kMaxUses))};
  shared_->taken.store(offered, std::memory_order_release);
  return plan;
}

std::size_t Journal::drain(std::span<Event> into) {
  const std::uint64_t head_at_takeover = shared_->head_at_takeover;
  std::uint64_t position = shared_->tail.load(std::memory_order_relaxed);
  std::size_t count = 0;
  for (const std::uint64_t head = shared_->head; position < head && count < into.size();
       ++position) {
    Event& event = shared_->events[position % kEvents];
    if (std::atomic_ref(event.sequence).load(std::memory_order_acquire) ==
        static_cast<std::uint32_t>(position + 1)) {
      into[count++] = {event.address, event.size, event.stamp, event.site, 0};
    } else if (position >= head_at_takeover) {
      break;
    }
  }
  shared_->tail.store(position, std::memory_order_release);
  return count;
}

std::uint64_t Journal::lost_events() const { return shared_->lost; }

bool Journal::wants_plan() const { return shared_->wanted; }

bool Journal::offer(const Plan& plan) {
  const std::uint32_t offered = shared_->offered.load(std::memory_order_relaxed);
  if (plan.first_uses.size() > kMaxTicks || plan.uses.size() > kMaxUses ||
      shared_->taken.load(std::memory_order_acquire) != offered) {
    return false;
  }
  Shared::PlanBuffer& buffer = shared_->plan_buffers[(offered + 1) % 2];
  buffer.first_tick = plan.first_tick;
  buffer.ticks = plan.first_uses.size();
  buffer.use_count = plan.uses.size();
  std::ranges::copy(plan.first_uses, buffer.first_uses.begin());
  std::ranges::copy(plan.uses, buffer.uses.begin());
  shared_->offered.store(offered + 1, std::memory_order_release);
  return true;
}

}  // namespace ebbtide
