#include "device/shared_page.hpp"

#include <algorithm>

namespace ebbtide {
namespace {

Status wait_for(Driver& driver, NativeStream stream) {
  NativeEvent event = 0;
  if (!driver.record(stream, event).ok()) return driver.wait_for_all_streams();
  Status status;
  for (bool complete = false; status.ok() && !complete;) {
    status = driver.wait(event);
    if (status.ok()) status = driver.query(event, complete);
  }
  driver.recycle(event);
  return status;
}

// The backend copies only parked frames, and a page that a neighbour pins cannot be parked.
Status copy_attached(Driver& driver, Address to, Address from, std::size_t size, CopyKind kind) {
  if (size == 0) return {};
  NativeStream stream = 0;
  EBBTIDE_TRY(driver.create_stream(stream));
  Status status = driver.copy(stream, to, from, size, kind);
  if (status.ok()) status = wait_for(driver, stream);
  driver.destroy_stream(stream);
  return status;
}

}  // namespace

void SharedPage::add(Range place, Range memory) {
  const Locked locked(lock_);
  parts_.try_emplace(place.start, *this, place, memory);
}

void SharedPage::remove(const Part& part) {
  const Locked locked(lock_);
  parts_.erase(Address{part.place.start});
}

Part* SharedPage::part_at(Address address) {
  const auto after = parts_.upper_bound(address);
  if (after == parts_.begin()) return nullptr;
  Part& part = std::prev(after)->second;
  return part.place.contains(address) ? &part : nullptr;
}

Range SharedPage::room_after_parts() const {
  return Range::between(empty() ? range_.start : parts_.rbegin()->second.place.end(), range_.end());
}

bool SharedPage::is_loaded(const Part& part) {
  const Locked locked(lock_);
  return part.is_loaded;
}

Status SharedPage::open(Part& part, Access access) {
  // The page was in memory already, for its other parts, and may be read-only.
  if (!is_loaded(part)) EBBTIDE_TRY(residency_.set_dirty(range_.start, true));
  const Locked locked(lock_);
  part.is_wanted = true;
  if (!part.is_loaded) {
    EBBTIDE_TRY(copy_attached(driver_, part.place.start, part.memory.start, part.memory.size,
                              CopyKind::kToDevice));
    part.is_loaded = true;
  }
  if (access == Access::kWrite) part.is_dirty = true;
  return {};
}

Status SharedPage::write_back(Part& part) {
  const PinRequest page{range_, Access::kRead};
  while (part.is_dirty) {
    if (part.pins != 0) return {Failure::kNoRoom};
    const Status saved = residency_.write_back(range_);
    if (saved.failure != Failure::kNoRoom) return saved;
    // With no room for new pins, this succeeds only if the page is still pinned.
    const Status pinned = residency_.pin({&page, 1}, 0);
    if (pinned.failure == Failure::kNoRoom) continue;
    EBBTIDE_TRY(pinned);
    const Status copied = write_back_from_pinned_page(part);
    residency_.unpin({&page, 1});
    return copied;
  }
  return {};
}

Status SharedPage::write_back_from_pinned_page(Part& part) {
  const Locked locked(lock_);
  if (!part.is_dirty) return {};
  if (part.pins != 0) return {Failure::kNoRoom};
  EBBTIDE_TRY(copy_attached(driver_, part.memory.start, part.place.start, part.memory.size,
                            CopyKind::kToHost));
  part.is_dirty = false;
  return {};
}

Status SharedPage::offload(Part& part) {
  const Status saved = write_back(part);
  if (saved.failure != Failure::kNoRoom) EBBTIDE_TRY(saved);
  {
    const Locked locked(lock_);
    if (part.pins != 0 || part.is_dirty) return {};
    part.is_wanted = part.is_loaded = false;
    const auto is_wanted = [](const auto& entry) { return entry.second.is_wanted.load(); };
    if (std::ranges::any_of(parts_, is_wanted)) return {};
  }
  return residency_.offload(range_);
}

Status SharedPage::set_dirty(Part& part, bool dirty) {
  if (dirty) EBBTIDE_TRY(residency_.set_dirty(range_.start, true));
  const Locked locked(lock_);
  part.is_dirty = dirty;
  return {};
}

Status SharedPage::load(Frame frame) {
  const Locked locked(lock_);
  for (auto& [start, part] : parts_) {
    part.is_loaded = part.is_wanted;
    if (!part.is_loaded || part.memory.empty()) continue;
    EBBTIDE_TRY(driver_.memory().copy_in(frame, offset_of(part), bytes_at(part.memory.start),
                                         part.memory.size));
  }
  return {};
}

Status SharedPage::save(Frame frame) {
  const Locked locked(lock_);
  for (auto& [start, part] : parts_) {
    if (part.is_dirty && !part.memory.empty()) {
      EBBTIDE_TRY(driver_.memory().copy_out(frame, offset_of(part), bytes_at(part.memory.start),
                                            part.memory.size));
    }
    part.is_dirty = false;
  }
  return {};
}

}  // namespace ebbtide
